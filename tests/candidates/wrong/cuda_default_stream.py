"""It launches on the default stream."""

from _cuda import model_with

ModelNew = model_with("default_stream", "<<<blocks, 256, 0, stream>>>", "<<<blocks, 256>>>")
