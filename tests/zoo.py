"""Public architectures with random weights. Nothing is downloaded."""

from functools import partial

import torch
from torch import nn


def _timm(name):
    import timm

    return timm.create_model(name, num_classes=10)


def _torchvision(name):
    import torchvision

    return torchvision.models.get_model(name, num_classes=10)


def _transformers(name, config, **options):
    import transformers

    return getattr(transformers, name)(getattr(transformers, config)(**options))


ARCHITECTURES = {
    **{
        name: partial(_timm, name)
        for name in (
            *("mobilenetv1_100", "mobilenetv2_050", "tf_efficientnet_b0", "convnext_atto"),
            *("legacy_xception", "inception_next_tiny", "fastvit_t8", "mobilenetv4_conv_small"),
            "ghostnet_050",
        )
    },
    **{
        name: partial(_torchvision, name)
        for name in ("shufflenet_v2_x1_0", "mobilenet_v3_small", "mnasnet0_5")
    },
    "segformer": partial(
        _transformers, "SegformerForSemanticSegmentation", "SegformerConfig", depths=[1] * 4
    ),
    "hf_mobilenet_v2": partial(
        _transformers,
        "MobileNetV2ForImageClassification",
        "MobileNetV2Config",
        depth_multiplier=0.35,
    ),
    "hf_convnext_v2": partial(
        _transformers,
        "ConvNextV2ForImageClassification",
        "ConvNextV2Config",
        depths=[1] * 4,
        hidden_sizes=[16, 32, 48, 64],
    ),
}


def logits(output):
    return getattr(output, "logits", output)


def build(name):
    """In evaluation mode, with norms that have measured their inputs and have random scales."""
    torch.manual_seed(0)
    model = ARCHITECTURES[name]()
    with torch.no_grad():
        for label, parameter in model.named_parameters():
            if "gamma" in label:  # layer scales start so small that they would hide their branch
                parameter.uniform_(0.2, 0.6)
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = None
                module.weight.uniform_(0.5, 1.5)
                module.bias.normal_(0, 0.3)
        model.train()(torch.randn(8, 3, 64, 64))
    return model.eval()
