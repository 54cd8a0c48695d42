"""conversion_report(): what convert() did to each convolution of a model."""

from dataclasses import dataclass

from torch import nn

from sepconv.conversion.eligibility import convolutions, mixin_for
from sepconv.conversion.layers import Converted


@dataclass(frozen=True)
class ConversionReport:
    """Both dictionaries are keyed by the names that `named_modules()` gives."""

    converted: dict[str, str]  # "depthwise" or "pointwise"
    skipped: dict[str, str]  # the reason

    def __str__(self) -> str:
        lines = []
        for heading, layers in (("converted", self.converted), ("skipped", self.skipped)):
            lines.append(f"{len(layers)} {heading}")
            lines += [f"  {name or '(the model)'}: {text}" for name, text in layers.items()]
        return "\n".join(lines)


def conversion_report(model: nn.Module) -> ConversionReport:
    """Which of the model's convolutions are converted, and why the others are not."""
    report = ConversionReport({}, {})
    for name, layer in convolutions(model):
        if isinstance(layer, Converted):
            report.converted[name] = layer.operator
        else:
            mixin = mixin_for(layer)
            waiting = "it can be converted; call convert()"
            report.skipped[name] = mixin if isinstance(mixin, str) else waiting
    return report
