"""The videos that have been opened. Each is known by its content, wherever it moves.

An open video holds files, its project's lock and sessions on the server. So it is closed once no
page asks for it, and opened again when one does.
"""

import hashlib
import json
import math
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
IDLE_S = 120.0
"""A page in a background tab may ask only once a minute."""
MOST_OPEN = 8
_KEY_LENGTH = 20
_LONGEST_UPLOAD_S = 24 * 3600


@dataclass(slots=True)
class Work:
    name: str
    frames: Frames
    project: Project
    tracker: Tracker
    resources: ExitStack
    used_at: float


class Library:
    def __init__(self, projects: Path, cache: Path, client: AnyClient) -> None:
        self.cache, self.client, self.info = cache, client, client.info()
        self._projects = projects
        self._open: dict[str, Work] = {}
        self._lock = threading.RLock()
        self._requests: list[str] = []
        # Opening a video takes a while, and must not hold up the requests for others.
        self._requests_lock = threading.Lock()
        self.make_folders()
        for upload in cache.glob("upload-*"):  # Left by a command that was killed.
            if time.time() - upload.stat().st_mtime > _LONGEST_UPLOAD_S:
                shutil.rmtree(upload, ignore_errors=True)
        self._closing = threading.Event()
        self._sweeper = threading.Thread(target=self._sweep, name="gatrack-ui-library")
        self._sweeper.start()

    def make_folders(self) -> None:
        """People clear caches while programs run."""
        for folder in self._projects, self.cache:
            folder.mkdir(0o700, parents=True, exist_ok=True)

    def add(self, source: Path, upload_name: str | None = None) -> str:
        """Open a video and give its key. An upload is moved into the cache."""
        key = _key(source)
        with self._lock:
            if key in self._open and (self._open[key].frames.problem or self._is_wiped(key)):
                self._close(key)
            if key not in self._open:
                if upload_name:
                    (self.cache / key).mkdir(exist_ok=True)
                    source = source.replace(self.cache / key / source.name)
                self._load(key, upload_name or source.resolve().name, source.resolve())
        return key

    @contextmanager
    def using(self, key: str) -> Iterator[Work]:
        """The video stays open throughout the block."""
        with self._requests_lock:
            self._requests.append(key)
        try:
            work = self.get(key)
            work.used_at = time.monotonic()
            yield work
        finally:
            with self._requests_lock:
                self._requests.remove(key)

    def get(self, key: str) -> Work:
        if (work := self._open.get(key)) and not self._is_wiped(key):
            return work
        with self._lock:
            if self._is_wiped(key):
                self._close(key)
            if key not in self._open:
                self._reopen(key)
            return self._open[key]

    def leave(self, key: str) -> None:
        """A page has gone on to something else."""
        if work := self._open.get(key):
            work.used_at = -math.inf
            self._close_unused()

    def forget(self, key: str) -> None:
        """Take a video off the list, and delete its frames and our copy. Its project is kept."""
        with self._lock:
            self._note(key).unlink()
            self._close(key)
            shutil.rmtree(self.cache / key, ignore_errors=True)

    def recent(self) -> list[dict[str, object]]:
        opened = sorted(((note.stat().st_mtime, note) for note in self._notes()), reverse=True)
        return [
            {"key": note.stem, "name": json.loads(note.read_text())["name"], "opened": time_s}
            for time_s, note in opened[:50]
        ]

    def close(self) -> None:
        self._closing.set()
        self._sweeper.join()
        for key in list(self._open):
            self._close(key)

    def _close(self, key: str) -> None:
        if work := self._open.pop(key, None):
            work.resources.close()

    def _sweep(self) -> None:
        while not self._closing.wait(IDLE_S / 10):
            self._close_unused()

    def _close_unused(self) -> None:
        with self._lock, ExitStack() as closing, self._requests_lock:
            latest = sorted(self._open.items(), key=lambda item: -item[1].used_at)
            for rank, (key, work) in enumerate(latest):
                is_busy = key in self._requests or work.tracker.is_running or work.frames.is_reading
                if not is_busy and (rank >= MOST_OPEN or time.monotonic() - work.used_at > IDLE_S):
                    closing.push(self._open.pop(key).resources)

    def _is_wiped(self, key: str) -> bool:
        """Whether an open video's frames have been deleted. A run makes do with the open file."""
        work = self._open.get(key)
        return bool(work and not work.tracker.is_running and not work.frames.path.exists())

    def _note(self, key: str) -> Path:
        for note in self._notes():
            if note.stem == key:
                return note
        raise VideoError("this video is not among the recent ones; open it again")

    def _notes(self) -> list[Path]:
        return list(self._projects.glob("?" * _KEY_LENGTH + ".json"))

    def _reopen(self, key: str) -> None:
        note = json.loads(self._note(key).read_text())
        name, source = note["name"], Path(note["source"])
        is_same = False
        with suppress(OSError, VideoError):
            is_same = _key(source) == key
        try:
            self._load(key, name, source if is_same else None)
        except VideoError as error:
            if is_same:
                raise
            fate = "has changed" if source.exists() else "has moved or been deleted"
            is_upload = source.is_relative_to(self.cache.resolve())
            reason = "so is the page's copy of it" if is_upload else f"{source} {fate}"
            raise VideoError(
                f"the decoded frames of {name} are gone, and {reason}. "
                "Open it again: its marks and tracks are kept"
            ) from error

    def _load(self, key: str, name: str, source: Path | None) -> None:
        folder, note = self.cache / key, self._projects / f"{key}.json"
        name = name.encode(errors="replace").decode()
        self.make_folders()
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
            work = Work(name, frames, project, tracker, stack.pop_all(), time.monotonic())
        self._open[key] = work
        self._close_unused()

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
