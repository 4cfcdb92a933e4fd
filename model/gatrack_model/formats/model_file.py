"""Model files: safetensors, with the format version, a checksum and provenance in the metadata.

This module imports no torch, so that a bad file is refused at once.
"""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from gatrack.errors import ModelFileError
from gatrack_model.formats.designs import Design, parse_design
from gatrack_model.formats.files import replacing

FORMAT_VERSION = 3
DEFAULT_MODEL = "fast"
_DEFAULT_PATH = Path(__file__).parents[1] / "weights" / "fast.safetensors"
# Version 1 held the graphs for the CPU runtime, which now come with the package.
_GRAPH_PREFIX = "onnx/"

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class ModelFile:
    name: str
    digest: str
    design: Design
    weights: Arrays
    format_version: int
    provenance: dict[str, Any]


def write_model_file(
    path: Path, design: Design, weights: Arrays, provenance: dict[str, Any]
) -> None:
    tensors = {name: np.ascontiguousarray(weight) for name, weight in weights.items()}
    description = {
        "format_version": FORMAT_VERSION,
        "config": asdict(design),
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
        provenance = description["provenance"]
    except (SafetensorError, OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelFileError(f"{path} is damaged, or is not a model file: {error}") from error
    if digest_of(tensors) != digest:
        raise ModelFileError(f"{path} is damaged: its tensors do not match their checksum")
    weights = {name: tensors[name] for name in names if not name.startswith(_GRAPH_PREFIX)}
    name = model if model == DEFAULT_MODEL else path.name
    return ModelFile(name, digest, design, weights, version, provenance)


def digest_of(tensors: Arrays) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()
