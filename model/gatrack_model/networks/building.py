"""From a design to its network, and a file's weights into it."""

from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from gatrack_model.formats.designs import CgacdDesign, Design, SiamGatDesign
from gatrack_model.formats.model_file import Arrays, ModelFile
from gatrack_model.formats.thresholds import AccurateThresholds, FastThresholds, Thresholds
from gatrack_model.networks.fast.ablations import build_fast
from gatrack_model.networks.fast.model import FastModel
from gatrack_model.networks.model import Network
from gatrack_model.networks.published.model import PaperModel


def build_network(design: Design) -> nn.Module:
    """Untrained. Only the published networks import torchvision."""
    if isinstance(design, SiamGatDesign):
        from gatrack_model.networks.published.siamgat import SiamGat

        return SiamGat(design)
    if isinstance(design, CgacdDesign):
        from gatrack_model.networks.published.cgacd import Cgacd

        return Cgacd(design)
    return build_fast(design)


def load_network(file: ModelFile) -> nn.Module:
    network = build_network(file.design)
    load_weights(network, file)
    return network.requires_grad_(False).eval()


def load_model(
    weights: ModelFile | Path, thresholds: Thresholds, device: torch.device, half: bool | None
) -> Network:
    """Ready for the backend. Only `accurate` has a use for half precision on a CPU."""
    if isinstance(thresholds, AccurateThresholds):
        from gatrack_model.networks.accurate.model import load_accurate

        return load_accurate(cast(Path, weights), thresholds, device, half)
    network: Any = load_network(cast(ModelFile, weights))
    half = bool(half) and device.type != "cpu"
    if isinstance(thresholds, FastThresholds):
        return FastModel(network, thresholds, device, half)
    return PaperModel(network, thresholds, device, half)


def weights_of(network: nn.Module) -> Arrays:
    """Without the counters of batch normalisation, which nothing reads."""
    tensors = network.state_dict().items()
    return {n: t.cpu().numpy() for n, t in tensors if not n.endswith("num_batches_tracked")}


def load_weights(network: nn.Module, file: ModelFile) -> None:
    """`network` must be untrained. Any tensor that does not fit is refused by name."""
    fresh = weights_of(network)
    weights = file.fitted({name: weight.shape for name, weight in fresh.items()}, fresh)
    network.load_state_dict({n: torch.from_numpy(w) for n, w in weights.items()}, strict=False)
