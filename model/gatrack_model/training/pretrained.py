"""Starting a backbone from ImageNet weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from gatrack.errors import ModelFileError
from gatrack_model.formats import hub
from gatrack_model.formats.checkpoints import read_tensors
from gatrack_model.networks.building import weights_of
from gatrack_model.networks.fast.backbone import Backbone, InvertedResidual, SqueezeExcite
from gatrack_model.networks.fast.network import FastNetwork
from gatrack_model.tracking.crops import IMAGENET_MEAN_BGR, IMAGENET_STD_BGR

_MEAN_BGR, _STD_BGR = torch.tensor(IMAGENET_MEAN_BGR), torch.tensor(IMAGENET_STD_BGR)


def _read(source: str) -> dict[str, Tensor]:
    """`source` is a safetensors or PyTorch file, or the name of a model on the Hugging Face hub."""
    if Path(source).is_file() and not source.lower().endswith(".safetensors"):
        return read_tensors(Path(source))
    try:
        path = source if Path(source).is_file() else hub.download(source, "model.safetensors")
        return load_file(path)
    except Exception as error:
        raise ModelFileError(f"cannot load the backbone weights {source}: {error}") from error


@contextmanager
def _fitting(source: str) -> Iterator[dict[str, Tensor]]:
    weights = _read(source)
    try:
        yield weights
    except (KeyError, RuntimeError) as error:
        raise ModelFileError(
            f"the backbone weights {source} are of another network: {error!r:.200}"
        ) from error


def load_same_names(backbone: nn.Module, source: str) -> None:
    with _fitting(source) as weights:
        _fill(backbone, weights)


def load_resnet(backbone: nn.Module, source: str) -> None:
    """From torchvision's ResNet-50, which takes normalised RGB and has 1 x 1 shortcuts."""
    with _fitting(source) as weights:
        stem = weights["conv1.weight"].flip(1) / _STD_BGR.view(3, 1, 1)
        weights["conv1.weight"] = stem
        weights["bn1.running_mean"] += stem.sum((2, 3)) @ _MEAN_BGR
        for name in "layer2.0.downsample.0.weight", "layer3.0.downsample.0.weight":
            weights[name] = functional.pad(weights[name], (1, 1, 1, 1))
        _fill(backbone, weights)


def _fill(backbone: nn.Module, weights: dict[str, Tensor]) -> None:
    names = [name for name in weights_of(backbone) if not name.startswith("channel_reduce.")]
    backbone.load_state_dict({name: weights[name] for name in names}, strict=False)


def load_imagenet(backbone: Backbone, source: str) -> None:
    """From timm's MobileNetV3-Large."""
    with _fitting(source) as weights:
        _fold_into(backbone, weights)


@torch.no_grad()
def _fold_into(backbone: Backbone, weights: dict[str, Tensor]) -> None:
    def fold(target: nn.Conv2d, convolution: str, norm: str) -> None:
        gain = weights[f"{norm}.weight"] / (weights[f"{norm}.running_var"] + 1e-5).sqrt()
        weight = weights[f"{convolution}.weight"] * gain.view(-1, 1, 1, 1)
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
        target.load_state_dict({"weight": weight, "bias": bias})

    fold(backbone.stem, "conv_stem", "bn1")
    # The published stem takes normalised RGB; ours takes centred BGR.
    backbone.stem.weight.copy_(backbone.stem.weight.flip(1) / _STD_BGR.view(1, 3, 1, 1))
    for name, block in backbone.stages.named_modules(prefix="blocks"):
        if not isinstance(block, InvertedResidual):
            continue
        layers = [(block.depthwise, "conv_dw"), (block.project, "conv_pw")]
        if block.expand is not None:
            layers = [(block.expand, "conv_pw"), layers[0], (block.project, "conv_pwl")]
        for number, (layer, theirs) in enumerate(layers, 1):
            fold(layer, f"{name}.{theirs}", f"{name}.bn{number}")
        if isinstance(block.gate, SqueezeExcite):
            for layer, theirs in (block.gate.squeeze, "reduce"), (block.gate.excite, "expand"):
                prefix = f"{name}.se.conv_{theirs}"
                layer.load_state_dict({k: weights[f"{prefix}.{k}"] for k in ("weight", "bias")})


@torch.no_grad()
def standardise_features(network: FastNetwork, crops: Tensor) -> None:
    """Give each backbone channel zero mean and unit variance on these crops."""
    deviation, mean = torch.std_mean(network.backbone(crops)[0].flatten(0, 2), 0)
    network.feature_scale.copy_(1 / (deviation + 1e-3))
    network.feature_shift.copy_(-mean * network.feature_scale)
