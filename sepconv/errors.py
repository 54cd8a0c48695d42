"""Errors of sepconv's own. Arguments that PyTorch refuses raise PyTorch's exception types."""


class UnsupportedError(RuntimeError):
    """A forced variant cannot run this call."""


class BuildError(RuntimeError):
    """A kernel did not compile."""


class ProblemFileError(ValueError):
    """A problem file cannot be read, or its Model is not a convolution that we know."""


class EmulatorFault(RuntimeError):
    """The emulator caught a kernel doing what a GPU does not allow or does not define."""
