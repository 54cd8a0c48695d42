"""Fast depthwise, pointwise and depthwise-separable convolutions for PyTorch."""

from sepconv import operator_shortcut
from sepconv.conversion import convert, revert
from sepconv.conversion.report import ConversionReport, conversion_report
from sepconv.drop_in import conv2d
from sepconv.errors import BuildError, EmulatorFault, UnsupportedError
from sepconv.functional import (
    depthwise_conv1d,
    depthwise_conv2d,
    pointwise_conv2d,
    separable_conv2d,
)
from sepconv.fusion import fuse
from sepconv.modules import DepthwiseConv2d, PointwiseConv2d, SeparableConv2d
from sepconv.recording import Call, record

operator_shortcut.install()

__version__ = "0.1.0"

__all__ = [
    "BuildError",
    "Call",
    "ConversionReport",
    "DepthwiseConv2d",
    "EmulatorFault",
    "PointwiseConv2d",
    "SeparableConv2d",
    "UnsupportedError",
    "conv2d",
    "conversion_report",
    "convert",
    "depthwise_conv1d",
    "depthwise_conv2d",
    "fuse",
    "pointwise_conv2d",
    "record",
    "revert",
    "separable_conv2d",
]
