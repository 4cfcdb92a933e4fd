"""From a design to its network, and a file's weights into it."""

import numpy as np
import torch
from torch import nn

from gatrack.errors import ModelFileError
from gatrack_model.formats.designs import CgacdDesign, Design, SiamGatDesign
from gatrack_model.formats.model_file import Arrays, ModelFile
from gatrack_model.networks.fast.ablations import build_fast

# Version 1 files lack these parts. Fresh ones have no effect, since their outputs start at zero.
_ADDED_IN_VERSION_2 = (
    "recall.",
    "from_recall.",
    "detail_to_appearance.",
    "content_to_appearance.",
    "appearance_norm.",
    "to_corner_evidence.",
    "corners.",
)
_MOST_FAULTS_NAMED = 5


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


def weights_of(network: nn.Module) -> Arrays:
    """Without the counters of batch normalisation, which nothing reads."""
    tensors = network.state_dict().items()
    return {n: t.cpu().numpy() for n, t in tensors if not n.endswith("num_batches_tracked")}


def load_weights(network: nn.Module, file: ModelFile) -> None:
    """`network` must be untrained. Any tensor that does not fit is refused by name."""
    needed, given = weights_of(network), file.weights
    if file.format_version == 1:
        given = given | {n: needed[n] for n in needed if n.startswith(_ADDED_IN_VERSION_2)}
    faults = [f"{name} is missing" for name in needed if name not in given]
    for name, weight in given.items():
        if name not in needed:
            faults.append(f"{name} is not part of it")
        elif weight.shape != needed[name].shape:
            faults.append(f"{name} has the shape {weight.shape}, not {needed[name].shape}")
        elif not np.isfinite(weight).all():
            faults.append(f"{name} holds NaN or infinity")
        elif name.endswith("running_var") and (weight < 0).any():
            faults.append(f"{name} holds a negative variance")
    if faults:
        rest = len(faults) - _MOST_FAULTS_NAMED
        named = faults[:_MOST_FAULTS_NAMED] + [f"and {rest} more"] * (rest > 0)
        raise ModelFileError(
            f"{file.name} does not fit the {file.design.family} network: {'; '.join(named)}"
        )
    network.load_state_dict({n: torch.from_numpy(w) for n, w in given.items()}, strict=False)
