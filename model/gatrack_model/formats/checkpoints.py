"""PyTorch checkpoints, read without running anything that they name."""

import re
import reprlib
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gatrack.errors import ModelFileError
from gatrack_model.formats.designs import CgacdDesign, Design, SiamGatDesign
from gatrack_model.formats.model_file import Arrays

_FAMILY_PARTS: dict[Design, tuple[str, ...]] = {
    SiamGatDesign(): ("car_head.", "attention.fi."),
    CgacdDesign(): ("cornerdet.", "attention.channel_pool_ag."),
}
# The GOT-10k model of SiamGAT has neither.
_OPTIONAL_BIASES = ("attention.query", "attention.support")


class _Unread:
    """Stands in for a value that training saved beside the weights."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


# CGACD's settings are an EasyDict, and an optimiser's learning rates are often NumPy numbers.
_STAND_INS: list[Any] = [
    (OrderedDict, "easydict.EasyDict"),
    (_Unread, "numpy.dtype"),
    (_Unread, "numpy.core.multiarray.scalar"),
    (_Unread, "numpy._core.multiarray.scalar"),
]


def read_tensors(path: Path) -> dict[str, Tensor]:
    """A state dictionary, bare or under `state_dict`, without DataParallel's prefix."""
    try:
        with torch.serialization.safe_globals(_STAND_INS), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # Damage shows as any of a dozen kinds of error.
        if named := re.search(r"GLOBAL (\w\S*)", str(error)):
            raise ModelFileError(
                f"{path} is refused: it names {named[1]}, and loading that could run code; "
                "save the state dictionary alone"
            ) from None
        raise ModelFileError(
            f"{path} is truncated or damaged, or is not a PyTorch checkpoint of plain tensors"
        ) from error
    state = content.get("state_dict", content) if isinstance(content, dict) else None
    if not isinstance(state, dict) or not state:
        raise ModelFileError(f"{path} holds no state dictionary, bare or under 'state_dict'")
    for name, value in state.items():
        if not (isinstance(name, str) and _is_plain(value)):
            raise ModelFileError(
                f"{path} holds no state dictionary, bare or under 'state_dict': "
                f"{name!r} is no plain tensor, among the keys {reprlib.repr(list(state))}"
            )
    tensors = {name.removeprefix("module."): value.detach() for name, value in state.items()}
    if len(tensors) < len(state):
        raise ModelFileError(f"{path} holds a tensor twice, with and without 'module.'")
    return tensors


def read_checkpoint(path: Path) -> tuple[Design, Arrays]:
    """The family, as its keys give it, and the weights in float32."""
    tensors = read_tensors(path)
    found = [d for d, parts in _FAMILY_PARTS.items() if any(n.startswith(parts) for n in tensors)]
    if not found:
        raise ModelFileError(
            f"{path} holds another model than SiamGAT or CGACD: its {len(tensors):,} tensors "
            f"begin with {next(iter(tensors))!r}"
        )
    for layer in _OPTIONAL_BIASES:
        if (weight := tensors.get(f"{layer}.weight")) is not None:
            tensors.setdefault(f"{layer}.bias", torch.zeros(weight.shape[:1]))
    norms = [name.removesuffix("running_mean") for name in tensors if name.endswith("running_mean")]
    counters = {f"{norm}num_batches_tracked" for norm in norms}
    weights = {name: tensor for name, tensor in tensors.items() if name not in counters}
    for name, weight in weights.items():
        if not weight.is_floating_point():
            raise ModelFileError(f"{path} does not fit its network: {name} holds {weight.dtype}")
    return found[0], {name: weight.float().numpy() for name, weight in weights.items()}


def _is_plain(value: object) -> bool:
    """Dense, real, and no larger than its stored data, which a broadcast view could be."""
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_complex())
        and value.nbytes <= value.untyped_storage().nbytes()
    )
