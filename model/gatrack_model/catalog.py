"""From what a user calls a model to its files, and on to a backend that runs it.

PyTorch is imported only for a GPU, or for a model other than `fast`.
"""

import re
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gatrack
from gatrack._extras import require
from gatrack._frames import Lifetimes
from gatrack._settings import TrackingSettings
from gatrack.errors import ConfigurationError
from gatrack.geometry import FrameSize
from gatrack_model.backends import devices
from gatrack_model.backends.backend import Backend
from gatrack_model.formats import sam_files
from gatrack_model.formats.designs import PRESETS, Design, FastDesign, SiamGatDesign
from gatrack_model.formats.model_file import (
    DEFAULT_MODEL,
    FORMAT_VERSION,
    ModelFile,
    digest_of,
    read_model_file,
)
from gatrack_model.formats.thresholds import AccurateThresholds, default_thresholds
from gatrack_model.tracking.accurate import AccurateSearcher
from gatrack_model.tracking.frame_tracker import FrameTracker
from gatrack_model.tracking.published import PublishedSearcher
from gatrack_model.tracking.searcher import Searcher
from gatrack_model.tracking.values import Model

ACCURATE_MODEL = "accurate"
ACCURATE_REPOSITORY = "facebook/sam2.1-hiera-tiny"


class ModelSource(NamedTuple):
    model: Model
    weights: ModelFile | Path
    """One of our files, or SAM's folder."""

    @classmethod
    def of(cls, file: ModelFile) -> "ModelSource":
        # The weights alone do not say how SiamGAT tracks.
        tuned = f" ({file.design.preset})" if isinstance(file.design, SiamGatDesign) else ""
        return cls(Model(file.name + tuned, file.digest, file.design.family, file.thresholds), file)

    def open(self, settings: TrackingSettings, owns_process: bool = False) -> Backend:
        """Only with `owns_process` does it change what a library has set for the process."""
        model, weights = self
        # The ablations of `fast` have no exported graphs.
        if (
            isinstance(weights, ModelFile)
            and weights.design == FastDesign()
            and devices.is_cpu(settings.device)
        ):
            from gatrack_model.backends.onnx_runtime import OnnxBackend

            return OnnxBackend(model, weights, settings)
        for module in ("torch",) if model.reports_loss else ("torch", "torchvision"):
            require(module, f"the model {model.name}", "published")

        from gatrack_model.backends.pytorch import TorchBackend
        from gatrack_model.networks.building import load_model

        device = devices.choose_device(settings.device)
        if owns_process:
            devices.use_exact_convolutions(device)
        load = partial(load_model, weights, model.thresholds, device, settings.half_precision)
        return TorchBackend(model, load, device, settings)


def describe(
    backend: Backend, settings: TrackingSettings, max_message_bytes: int, idle_timeout_s: float
) -> gatrack.ServerInfo:
    model, slots = backend.model, backend.pool.size
    limits = gatrack.Limits(
        settings.max_frame_pixels,
        max_message_bytes,
        min(settings.max_targets_per_session, slots),
        slots,
        settings.max_sessions,
        idle_timeout_s,
    )
    return gatrack.ServerInfo(
        gatrack.__version__,
        backend.device,
        model.name,
        model.digest,
        model.reports_loss,
        masks=model.masks,
        point_starts=model.masks,
        limits=limits,
        packets=True,
        detections=model.reports_loss,
    )


def new_tracker(
    model: Model, size: FrameSize, masks: bool, max_targets: int, lives: Lifetimes | None = None
) -> FrameTracker:
    kind = {"fast": Searcher, "accurate": AccurateSearcher}.get(model.family, PublishedSearcher)
    return FrameTracker(kind(model, size, masks), max_targets, lives or Lifetimes())


def find_model(name: str, preset: str | None = None) -> ModelSource:
    """`name` is "fast", "accurate", a model file or checkpoint, or a SAM 2.1 folder or hub name."""
    is_folder = name not in (DEFAULT_MODEL, ACCURATE_MODEL) and Path(name).is_dir()
    if name != ACCURATE_MODEL and not is_folder and not _is_hub_name(name):
        return ModelSource.of(open_model_file(name, preset))
    if preset:
        raise _takes_no_preset(name)
    if is_folder:
        folder, name = Path(name), Path(name).resolve().name
    else:
        folder = sam_files.fetch(ACCURATE_REPOSITORY if name == ACCURATE_MODEL else name)
    digest = sam_files.check(folder)
    return ModelSource(Model(name, digest, ACCURATE_MODEL, AccurateThresholds()), folder)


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
        design = replace(file.design, preset=preset)  # type: ignore[arg-type]
        return replace(file, design=design, thresholds=default_thresholds(design))
    return file


def open_for_training(name: str, design: Design) -> ModelFile:
    """Raises unless the file is of this design, in all but its preset."""
    file = _read_checkpoint(path) if (path := _checkpoint_path(name)) else read_model_file(name)
    theirs = {key: value for key, value in asdict(file.design).items() if key != "preset"}
    if differing := [f'{k} = "{v}"' for k, v in theirs.items() if getattr(design, k, v) != v]:
        raise ConfigurationError(f"start_from {name} needs {', '.join(differing)} under [network]")
    return file


def _read_checkpoint(path: Path) -> ModelFile:
    require("torch", f"the checkpoint {path}", "published")
    from gatrack_model.formats.checkpoints import read_checkpoint

    design, weights = read_checkpoint(path)
    thresholds = default_thresholds(design)
    return ModelFile(path.name, digest_of(weights), design, thresholds, weights, FORMAT_VERSION, {})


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
    """Whether it is OWNER/NAME or OWNER/NAME@REVISION, and not a mistyped path."""
    parts = re.fullmatch(
        r"(\w[\w.-]*)/\w[\w.-]*(?<!\.safetensors)(?<!\.pt)(?<!\.pth)(?<!\.tar)(@[\w.-]+)?", name
    )
    return parts is not None and not Path(parts[1]).exists()
