"""The videos that have been opened. Each is known by its content, wherever it moves."""

import hashlib
import json
import shutil
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from gatrack.errors import VideoError
from gatrack.video import list_images
from gatrack_cli.commands.connect import AnyClient
from gatrack_cli.ui.frames import Frames
from gatrack_cli.ui.project import Project
from gatrack_cli.ui.tracking import Tracker
from gatrack_model.formats.files import replacing

CACHE_BYTES = 5_000_000_000
"""For the frames of videos that are not open."""
_KEY_LENGTH = 20
_LONGEST_UPLOAD_S = 24 * 3600


@dataclass(frozen=True, slots=True)
class Work:
    name: str
    frames: Frames
    project: Project
    tracker: Tracker


class Library:
    def __init__(self, projects: Path, cache: Path, client: AnyClient) -> None:
        self.cache, self.client, self.info = cache, client, client.info()
        self._projects = projects
        self._open: dict[str, Work] = {}
        self._lock = threading.RLock()
        self._stack = ExitStack()
        for folder in projects, cache:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        for upload in cache.glob("upload-*"):  # Left by a command that was killed.
            if time.time() - upload.stat().st_mtime > _LONGEST_UPLOAD_S:
                shutil.rmtree(upload, ignore_errors=True)

    def add(self, source: Path, upload_name: str | None = None) -> str:
        """Open a video and give its key. An upload is moved into the cache."""
        key = _key(source)
        with self._lock:
            if key not in self._open:
                if upload_name:
                    (self.cache / key).mkdir(exist_ok=True)
                    source = source.replace(self.cache / key / source.name)
                self._load(key, upload_name or source.resolve().name, source.resolve())
        return key

    def get(self, key: str) -> Work:
        if work := self._open.get(key):
            return work
        with self._lock:
            if key not in self._open:
                if key not in {note.stem for note in self._notes()}:
                    raise VideoError("this video has not been opened here yet")
                note = json.loads((self._projects / f"{key}.json").read_text())
                source = Path(note["source"])
                is_same = source.exists() and _key(source) == key
                self._load(key, note["name"], source if is_same else None)
            return self._open[key]

    def recent(self) -> list[dict[str, object]]:
        opened = sorted(((note.stat().st_mtime, note) for note in self._notes()), reverse=True)
        return [
            {"key": note.stem, "name": json.loads(note.read_text())["name"], "opened": time_s}
            for time_s, note in opened[:50]
        ]

    def close(self) -> None:
        self._stack.close()

    def _notes(self) -> list[Path]:
        return list(self._projects.glob("?" * _KEY_LENGTH + ".json"))

    def _load(self, key: str, name: str, source: Path | None) -> None:
        folder, note = self.cache / key, self._projects / f"{key}.json"
        name = name.encode(errors="replace").decode()
        folder.mkdir(exist_ok=True)
        folder.touch()
        self._trim_cache(keep={key, *self._open})
        with ExitStack() as stack:
            try:
                frames = Frames(folder, source, name)
            except VideoError:
                shutil.rmtree(folder)
                raise
            stack.callback(frames.close)
            project = Project(note.with_suffix(".sqlite"), frames.width, frames.height)
            stack.callback(project.close)
            tracker = Tracker(self.client, frames, project)
            stack.callback(tracker.close)
            if source:
                with replacing(note) as draft:
                    draft.write_text(json.dumps({"name": name, "source": str(source)}))
            self._stack.push(stack.pop_all())
        self._open[key] = Work(name, frames, project, tracker)

    def _trim_cache(self, keep: set[str]) -> None:
        folders = self.cache.glob("[0-9a-f]" * _KEY_LENGTH)
        total = 0
        for folder in sorted(folders, key=lambda folder: -folder.stat().st_mtime):
            if folder.name not in keep:
                total += sum(file.stat().st_size for file in folder.iterdir())
                if total > CACHE_BYTES:
                    shutil.rmtree(folder, ignore_errors=True)


def _key(source: Path) -> str:
    digest = hashlib.sha256()
    for path in list_images(source) if source.is_dir() else [source]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:_KEY_LENGTH]
