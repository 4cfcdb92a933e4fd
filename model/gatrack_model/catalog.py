"""From what a user calls a model to its files. No torch is imported until the model is loaded."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from gatrack.errors import ConfigurationError
from gatrack_model.formats.designs import PRESETS, Design, FastDesign, SiamGatDesign
from gatrack_model.formats.model_file import (
    DEFAULT_MODEL,
    FORMAT_VERSION,
    ModelFile,
    digest_of,
    read_model_file,
)

if TYPE_CHECKING:
    from torch import device as Device  # noqa: N812

    from gatrack_model.networks.model import Model

ACCURATE_MODEL = "accurate"
ACCURATE_REPOSITORY = "facebook/sam2.1-hiera-tiny"


@dataclass(frozen=True)
class ModelSource:
    name: str
    digest: str
    load: Callable[["Device", int, bool | None], "Model"]
    """Takes the device, the threads, and whether to use half precision; None leaves it open."""


def find_model(name: str, preset: str | None = None) -> ModelSource:
    """`name` is "fast", "accurate", a model file or checkpoint, or a SAM 2.1 folder or hub name."""
    is_folder = name not in (DEFAULT_MODEL, ACCURATE_MODEL) and Path(name).is_dir()
    if name != ACCURATE_MODEL and not is_folder and not _is_hub_name(name):
        file = open_model_file(name, preset)
        # The weights alone do not say how SiamGAT tracks.
        tuned = f" ({file.design.preset})" if isinstance(file.design, SiamGatDesign) else ""
        return ModelSource(file.name + tuned, file.digest, partial(_load_file, file))
    if preset:
        raise _takes_no_preset(name)

    from gatrack_model.formats import sam_files as files

    if is_folder:
        folder, name = Path(name), Path(name).resolve().name
    else:
        folder = files.fetch(ACCURATE_REPOSITORY if name == ACCURATE_MODEL else name)
    return ModelSource(name, files.check(folder), partial(_load_accurate, folder))


def open_model_file(name: str, preset: str | None = None) -> ModelFile:
    """One of ours, or an author's checkpoint. `preset` replaces any that the file records."""
    if preset and (preset := preset.lower()) not in PRESETS:
        raise ConfigurationError(f"unknown preset {preset!r}; use {', '.join(PRESETS)}")
    if path := _checkpoint_path(name):
        file = _read_checkpoint(path)
        if isinstance(file.design, SiamGatDesign) and not preset:
            raise ConfigurationError(
                f"{path} is a SiamGAT checkpoint, which does not record its mask rule and tracking "
                f"parameters; give --preset {'|'.join(PRESETS)}, as the file was published"
            )
    else:
        file = read_model_file(name)
    if preset and isinstance(file.design, FastDesign):
        raise _takes_no_preset(name)
    # CGACD has the same settings on every benchmark, so any preset is right for it.
    if preset and isinstance(file.design, SiamGatDesign):
        return replace(file, design=replace(file.design, preset=preset))  # type: ignore[arg-type]
    return file


def open_for_training(name: str, design: Design) -> ModelFile:
    """Raises unless the file is of this design, in all but its preset."""
    file = _read_checkpoint(path) if (path := _checkpoint_path(name)) else read_model_file(name)
    theirs = {key: value for key, value in asdict(file.design).items() if key != "preset"}
    if differing := [f'{k} = "{v}"' for k, v in theirs.items() if getattr(design, k, v) != v]:
        raise ConfigurationError(f"start_from {name} needs {', '.join(differing)} under [network]")
    return file


def _read_checkpoint(path: Path) -> ModelFile:
    from gatrack_model.formats.checkpoints import read_checkpoint

    design, weights = read_checkpoint(path)
    return ModelFile(path.name, digest_of(weights), design, weights, FORMAT_VERSION, {})


def _checkpoint_path(name: str) -> Path | None:
    """The file, if it begins as a zip archive or a pickle does, and not as safetensors."""
    if name == DEFAULT_MODEL or not (path := Path(name)).is_file():
        return None
    with path.open("rb") as file:
        start = file.read(9)
    return path if start.startswith((b"PK", b"\x80")) and not start.endswith(b"\0{") else None


def _takes_no_preset(name: str) -> ConfigurationError:
    return ConfigurationError(f"--preset is for SiamGAT models, and {name} is not one")


def _is_hub_name(name: str) -> bool:
    """Whether it is OWNER/NAME, and not a mistyped path."""
    parts = re.fullmatch(
        r"(\w[\w.-]*)/\w[\w.-]*(?<!\.safetensors)(?<!\.pt)(?<!\.pth)(?<!\.tar)", name
    )
    return parts is not None and not Path(parts[1]).exists()


def _load_file(file: ModelFile, device: "Device", threads: int, half: bool | None) -> "Model":
    if isinstance(file.design, FastDesign):
        from gatrack_model.networks.fast.model import load_model

        return load_model(file, device, threads, half)

    import torch

    from gatrack_model.networks.building import load_network
    from gatrack_model.networks.published.tracker import PaperModel, PaperNetwork

    torch.set_num_threads(threads if device.type == "cpu" else 1)
    return PaperModel(cast(PaperNetwork, load_network(file)), device, bool(half))


def _load_accurate(folder: Path, device: "Device", threads: int, half: bool | None) -> "Model":
    from gatrack_model.networks.accurate.model import load_model

    return load_model(folder, device, threads, half)
