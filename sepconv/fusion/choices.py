"""The choices that affect speed alone. A graph reads them when it is captured."""

# An NCHW graph runs in channels-last if that copies at most this share of the elements that our
# calls move. They gain about a fifth, and a copy costs two slow moves. 0 keeps every layout.
MAX_COPIED_SHARE = 0.08

# A Linear layer on images becomes a pointwise call if its narrower side is at most this wide.
# Beyond that the product outweighs the passes that are saved. 0 leaves them all to PyTorch.
MAX_LINEAR_CHANNELS = 384
