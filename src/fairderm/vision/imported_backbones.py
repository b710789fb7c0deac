"""Backbones of imported classifiers whose features are not timm's pooled output.

`Architecture.backbone` names one with a prefix, as in `torchvision:efficientnet_b0`. All of them
expect ImageNet's normalization, which is timm's default for an unknown name.
"""

from typing import Any

import torchvision
from torch import Tensor, nn

TORCHVISION_PREFIX = "torchvision:"
DISTILLED_PREFIX = "distilled:"
# The module that outputs the last feature map, in each family of torchvision's classifiers.
_LAST_STAGE_NAMES = (
    "features",
    "layer4",
    "trunk_output",
    "conv5",
    "encoder",
    "inception5b",
    "Mixed_7c",
)


def list_torchvision_classifiers() -> list[str]:
    """Return the names of torchvision's image classifiers."""
    # MNASNet loads only a state dict with version metadata, which safetensors does not store.
    return torchvision.models.list_models(torchvision.models, exclude="mnasnet*")


def create_torchvision_model(name: str, size: int, class_count: int = 2) -> nn.Module:
    """Create the untrained torchvision classifier `name` for inputs of `size` pixels."""
    options: dict[str, Any] = {}
    if name.startswith("vit_"):
        options = {"image_size": size}
    elif name.startswith("maxvit"):
        options = {"input_size": (size, size)}
    elif name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": False}
    return torchvision.models.get_model(name, num_classes=class_count, **options)


def find_last_linear(model: nn.Module) -> str | None:
    """Return the name of the last linear layer of `model`, which is torchvision's classifier."""
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    return names[-1] if names else None


class TorchvisionBackbone(nn.Module):
    """The torchvision classifier `name` without its last layer, for inputs of `size` pixels."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        self.model: Any = create_torchvision_model(name, size)
        classifier_name = find_last_linear(self.model)
        assert classifier_name
        self.num_features = self.model.get_submodule(classifier_name).in_features
        self.model.set_submodule(classifier_name, nn.Identity())
        self.num_prefix_tokens = int(name.startswith("vit_"))
        self.output_fmt = "NHWC" if name.startswith("swin") else "NCHW"

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the last feature map for N x 3 x H x W `images`, in the model's own layout."""
        stages = dict(self.model.named_children())
        stage_name = next((name for name in _LAST_STAGE_NAMES if name in stages), None)
        last_stage = stages[stage_name] if stage_name else self.model.blocks[-1]
        outputs: list[Tensor] = []
        with last_stage.register_forward_hook(lambda _, __, output: outputs.append(output)):
            self.model(images)
        return outputs[0]


class DistilledBackbone(nn.Module):
    """A distilled transformer `model`, whose features are its class and distillation tokens."""

    num_prefix_tokens = 2

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.num_features = self.num_prefix_tokens * model.num_features

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_features(images)[:, : self.num_prefix_tokens].flatten(1)

    def forward_features(self, images: Tensor) -> Tensor:
        """Return N x tokens x C activations for N x 3 x H x W `images`."""
        return self.model.forward_features(images)
