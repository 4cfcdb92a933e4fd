"""Starting the backbone from ImageNet weights in timm's layout."""

from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from gatrack.errors import ModelFileError
from gatrack_model.fast.backbone import Backbone, InvertedResidual, SqueezeExcite
from gatrack_model.fast.network import FastNetwork

_STD_BGR = 255 * torch.tensor([0.225, 0.224, 0.229])


@torch.no_grad()
def load_imagenet(backbone: Backbone, source: str) -> None:
    """`source` is a safetensors file, or the name of a model on the Hugging Face hub."""
    try:
        path = source if Path(source).is_file() else hf_hub_download(source, "model.safetensors")
        weights = load_file(path)
    except Exception as error:
        raise ModelFileError(f"cannot load the backbone weights {source}: {error}") from error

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
