"""From what a user calls a model to its files. No torch is imported until the model is loaded."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gatrack_model.model_file import DEFAULT_MODEL, ModelFile, read_model_file

if TYPE_CHECKING:
    from torch import device as Device  # noqa: N812

    from gatrack_model.seam import Model

ACCURATE_MODEL = "accurate"
ACCURATE_REPOSITORY = "facebook/sam2.1-hiera-tiny"


@dataclass(frozen=True)
class ModelSource:
    name: str
    digest: str
    load: Callable[["Device", int, bool | None], "Model"]
    """Takes the device, the threads, and whether to use half precision; None leaves it open."""


def find_model(name: str) -> ModelSource:
    """`name` is "fast", "accurate", a model file, or a SAM 2.1 folder or hub name."""
    is_folder = name not in (DEFAULT_MODEL, ACCURATE_MODEL) and Path(name).is_dir()
    if name != ACCURATE_MODEL and not is_folder and not _is_hub_name(name):
        file = read_model_file(name)
        return ModelSource(file.name, file.digest, partial(_load_fast, file))

    from gatrack_model.accurate import files

    if is_folder:
        folder, name = Path(name), Path(name).resolve().name
    else:
        folder = files.fetch(ACCURATE_REPOSITORY if name == ACCURATE_MODEL else name)
    return ModelSource(name, files.check(folder), partial(_load_accurate, folder))


def _is_hub_name(name: str) -> bool:
    """Whether it is OWNER/NAME, and not a mistyped path."""
    parts = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*(?<!\.safetensors)(?<!\.pt)(?<!\.pth)", name)
    return parts is not None and not Path(parts[1]).exists()


def _load_fast(file: ModelFile, device: "Device", threads: int, half: bool | None) -> "Model":
    from gatrack_model.fast.model import load_model

    return load_model(file, device, threads, half)


def _load_accurate(folder: Path, device: "Device", threads: int, half: bool | None) -> "Model":
    from gatrack_model.accurate.model import load_model

    return load_model(folder, device, threads, half)
