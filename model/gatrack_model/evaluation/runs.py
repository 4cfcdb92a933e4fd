"""A run's boxes and times, and the folder that keeps them so that a study can be resumed."""

import hashlib
import io
import json
import math
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gatrack.errors import DatasetError, FileError, InvalidInputError
from gatrack.geometry import Box
from gatrack.video import Pixels
from gatrack_model.datasets import Sequence
from gatrack_model.evaluation.scores import Footage, Tracker, follow
from gatrack_model.formats.files import DRAFTS, replacing

_MANIFEST = "gatrack-eval.json"


@dataclass(frozen=True)
class Run:
    boxes: list[Box | None]
    times_s: list[float]
    """What the tracker took for each frame, without the reading of it."""


@dataclass
class _Timed:
    tracker: Tracker
    last_s: float = 0

    def init(self, frame: Pixels, box: Box) -> None:
        began_s = time.perf_counter()
        self.tracker.init(frame, box)
        self.last_s = time.perf_counter() - began_s

    def update(self, frame: Pixels) -> Box | None:
        began_s = time.perf_counter()
        box = self.tracker.update(frame)
        self.last_s = time.perf_counter() - began_s
        return box


def make_run(
    tracker: Tracker, footage: Footage, start: Box | None, on_frame: Callable[[], object]
) -> Run:
    run, timed = Run([], []), _Timed(tracker)
    try:
        for box in follow(timed, footage, start):
            run.boxes.append(box)
            run.times_s.append(timed.last_s)
            on_frame()
    except InvalidInputError as error:
        raise DatasetError(f"{footage.name}: {error}") from error
    return run


class RunFolder:
    """Belongs to one study of one tracker. Each file in it is whole or not there."""

    def __init__(self, path: Path, sequences: list[Sequence], settings: dict[str, Any]) -> None:
        """Takes a new or empty folder, or one that was begun with these very arguments."""
        self.path = path
        self._results: list[str] = []
        manifest = settings | {"dataset": _fingerprint(sequences)}
        if (path / _MANIFEST).exists():
            self._check(manifest)
            return
        path.mkdir(parents=True, exist_ok=True)
        if any(not entry.match(DRAFTS) for entry in path.iterdir()):
            raise FileError(f"{path} holds other files; give a new or empty folder")
        self.write(_MANIFEST, json.dumps(manifest, indent=2).encode())

    def load(self, key: str, frames: int) -> Run | None:
        path = self.path / "runs" / f"{key}.npy"
        if not path.exists():
            return None
        try:
            rows = np.load(path).reshape(frames, 5).tolist()
        except (ValueError, EOFError) as error:
            raise FileError(f"{path} is damaged; delete it to make that run again") from error
        boxes = [None if math.isnan(row[0]) else Box(*row[:4]) for row in rows]
        return Run(boxes, [row[4] for row in rows])

    def save(self, key: str, run: Run) -> None:
        data, boxes = io.BytesIO(), [box or [math.nan] * 4 for box in run.boxes]
        np.save(data, np.column_stack([boxes, run.times_s]))
        self.write(f"runs/{key}.npy", data.getvalue())

    def write_results(self, files: dict[str, str]) -> None:
        for name, text in files.items():
            self.write(f"results/{name}", text.encode())
        self._results += files

    def write_submission(self) -> Path:
        """The result files written so far, as GOT-10k's server takes them."""
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
            for folder in dict.fromkeys(Path(name).parent for name in self._results):
                archive.write(self.path / "results" / folder, folder)
            for name in self._results:
                archive.write(self.path / "results" / name, name)
        return self.write("submission.zip", data.getvalue())

    def write(self, name: str, data: bytes) -> Path:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(data)
        return path

    def _check(self, manifest: dict[str, Any]) -> None:
        try:
            found = dict(json.loads((self.path / _MANIFEST).read_bytes()))
        except (ValueError, TypeError) as error:
            raise FileError(f"{self.path / _MANIFEST} is damaged; give a new folder") from error
        for key, value in manifest.items():
            if found.get(key) != value:
                raise FileError(
                    f"{self.path} holds results whose {key} is {found.get(key)}, not {value}; "
                    "give a new folder"
                )


def _fingerprint(sequences: list[Sequence]) -> str:
    """Of names, boxes and footage, wherever they lie. Hashing every image would take too long."""
    digest, seen = hashlib.sha256(), dict[str, Sequence]()
    for sequence in sequences:
        # Some file systems ignore case.
        if (other := seen.setdefault(sequence.name.lower(), sequence)) is not sequence:
            raise DatasetError(
                f"{other.footage} and {sequence.footage} are both named {sequence.name}, "
                "so their results would share a file"
            )
        files = sequence.images() or [sequence.footage]
        sizes = [file.stat().st_size for file in files]
        digest.update(json.dumps([sequence.name, sequence.boxes, sizes]).encode())
        with files[0].open("rb") as first:
            digest.update(hashlib.file_digest(first, "sha256").digest())
    return f"{digest.hexdigest()[:16]} ({len(sequences)} sequences)"
