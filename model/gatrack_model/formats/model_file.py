"""Model files: safetensors, with the design, thresholds, a checksum and provenance as metadata.

This module imports no torch, so that a bad file is refused at once.
"""

import hashlib
import json
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from gatrack.errors import ModelFileError
from gatrack_model.formats.designs import Design, parse_design
from gatrack_model.formats.files import replacing
from gatrack_model.formats.thresholds import (
    Thresholds,
    default_thresholds,
    earlier_fast_thresholds,
    parse_thresholds,
)

FORMAT_VERSION = 5
DEFAULT_MODEL = "fast"
_DEFAULT_PATH = Path(__file__).parents[1] / "weights" / "fast.safetensors"
# Version 1 held the graphs for the CPU runtime, which now come with the package.
_GRAPH_PREFIX = "onnx/"
# The parts of `fast` that earlier versions lack. They have no effect while their outputs are zero.
_ADDED_IN_VERSION = {
    2: (
        "recall.",
        "from_recall.",
        "detail_to_appearance.",
        "content_to_appearance.",
        "appearance_norm.",
        "to_corner_evidence.",
        "corners.",
    ),
    5: ("to_marked_mask.", "to_mask.", "from_masks.", "identity.", "judge."),
}
_MOST_FAULTS_NAMED = 5

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class ModelFile:
    name: str
    digest: str
    design: Design
    thresholds: Thresholds
    weights: Arrays
    format_version: int
    provenance: dict[str, Any]

    def fitted(self, shapes: dict[str, tuple[int, ...]], fresh: Arrays | None = None) -> Arrays:
        """Its weights, if they are those of a network with these shapes.

        What its version lacks is zero, or comes from the `fresh` weights of an untrained network.
        """
        given = dict(self.weights)
        if self.design.family == "fast" and self.format_version < 5:
            given.pop("positions", None)  # Those of the nodes, which follow from the crop's size.
            added = (parts for at, parts in _ADDED_IN_VERSION.items() if at > self.format_version)
            lacking = tuple(chain(*added))
            for name in (name for name in shapes if name.startswith(lacking)):
                given[name] = fresh[name] if fresh else np.zeros(shapes[name], np.float32)
        faults = [f"{name} is missing" for name in shapes if name not in given]
        for name, weight in given.items():
            if name not in shapes:
                faults.append(f"{name} is not part of it")
            elif weight.shape != shapes[name]:
                faults.append(f"{name} has the shape {weight.shape}, not {shapes[name]}")
            elif not np.isfinite(weight).all():
                faults.append(f"{name} holds NaN or infinity")
            elif name.endswith("running_var") and (weight < 0).any():
                faults.append(f"{name} holds a negative variance")
        if faults:
            rest = len(faults) - _MOST_FAULTS_NAMED
            named = faults[:_MOST_FAULTS_NAMED] + [f"and {rest} more"] * (rest > 0)
            raise ModelFileError(
                f"{self.name} does not fit the {self.design.family} network: {'; '.join(named)}"
            )
        return given


def write_model_file(
    path: Path,
    design: Design,
    weights: Arrays,
    provenance: dict[str, Any],
    thresholds: Thresholds | None = None,
) -> None:
    """Without `thresholds`, it holds its family's defaults."""
    tensors = {name: np.ascontiguousarray(weight) for name, weight in weights.items()}
    description = {
        "format_version": FORMAT_VERSION,
        "config": asdict(design),
        "thresholds": asdict(thresholds or default_thresholds(design)),
        "digest": digest_of(tensors),
        "provenance": provenance,
    }
    with replacing(path) as draft:
        draft.write_bytes(save(tensors, {"gatrack": json.dumps(description)}))


def read_model_file(model: str) -> ModelFile:
    """`model` is "fast" or a path."""
    path = _DEFAULT_PATH if model == DEFAULT_MODEL else Path(model)
    if not path.is_file():
        raise ModelFileError(
            f"there is no model file {path}; give fast, accurate, a model file or checkpoint, "
            "or a SAM 2.1 folder or hub name"
        )
    try:
        with safe_open(path, "numpy") as file:
            if "gatrack" not in (metadata := file.metadata() or {}):
                raise ModelFileError(f"{path} holds tensors, but is not a gatrack model")
            description = json.loads(metadata["gatrack"])
            if (version := description["format_version"]) not in range(1, FORMAT_VERSION + 1):
                raise ModelFileError(
                    f"{path} has format version {version}, and this release reads "
                    f"up to version {FORMAT_VERSION}; upgrade gatrack"
                )
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        design, digest = parse_design(description["config"]), description["digest"]
        stored = description.get("thresholds", {})
        if version < 5 and design.family == "fast":
            stored = earlier_fast_thresholds(stored)
        thresholds = parse_thresholds(design, stored)
        provenance = description["provenance"]
    except (SafetensorError, OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelFileError(f"{path} is damaged, or is not a model file: {error}") from error
    if digest_of(tensors) != digest:
        raise ModelFileError(f"{path} is damaged: its tensors do not match their checksum")
    weights = {name: tensors[name] for name in names if not name.startswith(_GRAPH_PREFIX)}
    name = model if model == DEFAULT_MODEL else path.name
    return ModelFile(name, digest, design, thresholds, weights, version, provenance)


def digest_of(tensors: Arrays) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()
