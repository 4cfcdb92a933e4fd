"""A video's frames by index, as JPEGs on disk.

Seeking in a container is neither exact nor quick, so the video is decoded once, in order. The
page and the tracker then get the very same bytes.
"""

import shutil
import threading
from contextlib import closing
from pathlib import Path

import simplejpeg

from gatrack.errors import InvalidInputError, VideoError
from gatrack.video import Video, VideoFrame, open_video
from gatrack_cli.ui.causes import cause
from gatrack_cli.ui.database import Database

_VERSION = 1
_QUALITY = 90
_SPARE_DISK_BYTES = 500_000_000
_SCHEMA = """
CREATE TABLE frames (frame INTEGER PRIMARY KEY, time_s REAL, jpeg BLOB NOT NULL);
CREATE TABLE video (width INTEGER, height INTEGER, frame_rate REAL);  -- Filled in last.
"""


class Frames:
    """`count` grows while `is_reading`. If reading ends early, `problem` says why."""

    def __init__(self, folder: Path, source: Path | None, name: str) -> None:
        self._folder, self._source, self._name = folder, source, name
        self.path = folder / f"frames-v{_VERSION}.sqlite"
        self._db = Database(self.path, _SCHEMA, _VERSION)
        self._closing = False
        self._reader: threading.Thread | None = None
        self.problem: str | None = None
        self.expected_count: int | None = None
        self.count: int = self._db("SELECT coalesce(max(frame) + 1, 0) FROM frames")[0][0]
        try:
            self._start()
        except BaseException as error:
            self._db.close()
            if isinstance(error, VideoError):
                raise VideoError(self._reworded(error)) from error
            raise

    @property
    def is_reading(self) -> bool:
        return self._reader is not None and self._reader.is_alive()

    def check(self, index: int) -> None:
        if index >= self.count and self.is_reading:
            raise InvalidInputError(f"frame {index} has not been read yet; try again in a moment")
        if index >= self.count and self.problem:
            raise VideoError(self.problem)
        if not 0 <= index < self.count:
            raise InvalidInputError(f"there is no frame {index}; the last is {self.count - 1}")

    def jpeg(self, index: int) -> bytes:
        self.check(index)
        return bytes(self._db("SELECT jpeg FROM frames WHERE frame = ?", index)[0][0])

    def time_s(self, index: int) -> float | None:
        time_s: float | None = self._db("SELECT time_s FROM frames WHERE frame = ?", index)[0][0]
        return time_s

    def stored_size(self) -> tuple[int, int] | None:
        """As `Video.stored_size`. It is kept, since the video may move."""
        if not self._db("SELECT 1 FROM stored") and self._source and self._source.is_file():
            video = open_video(self._source)
            with closing(video.frames):
                next(video.frames)
            self._keep_stored_size(video)
        return next(iter(self._db("SELECT width, height FROM stored")), None)

    def close(self) -> None:
        self._closing = True
        if self._reader:
            self._reader.join()
        self._db.close()

    def _keep_stored_size(self, video: Video) -> None:
        if video.stored_size:
            self._db("INSERT INTO stored VALUES (?, ?)", *video.stored_size)

    def _start(self) -> None:
        self._db("CREATE TABLE IF NOT EXISTS stored (width INTEGER, height INTEGER)")
        if whole := self._db("SELECT width, height, frame_rate FROM video"):
            self.width, self.height, self.frame_rate = whole[0]
            return
        if self._source is None:
            raise VideoError(f"the frames of {self._name} are not all here")
        video = open_video(self._source)
        first = next(video.frames)
        self.height, self.width = first.pixels.shape[:2]
        self.frame_rate, self.expected_count = video.frame_rate, video.frame_count
        self._keep(0, first)
        self._keep_stored_size(video)
        self._reader = threading.Thread(target=self._read, args=[video], name="gatrack-ui-frames")
        self._reader.start()

    def _read(self, video: Video) -> None:
        try:
            with closing(video.frames):
                for index, frame in enumerate(video.frames, 1):
                    if self._closing:
                        return
                    self._keep(index, frame)
            facts = self.width, self.height, self.frame_rate
            self._db("INSERT INTO video VALUES (?, ?, ?)", *facts)
        except Exception as error:  # Or the video would seem to end here.
            self.problem = f"{self._reworded(error)}. The first {self.count:,} frames are usable."

    def _keep(self, index: int, frame: VideoFrame) -> None:
        if index < self.count:  # From a reading that was cut short.
            return
        height, width = frame.pixels.shape[:2]
        if (width, height) != (self.width, self.height):
            raise VideoError(f"frame {index} is {width}x{height}, not {self.width}x{self.height}")
        if shutil.disk_usage(self._folder).free < _SPARE_DISK_BYTES:
            raise VideoError(f"the disk of {self._folder} is nearly full; choose another --folder")
        jpeg = simplejpeg.encode_jpeg(frame.pixels, _QUALITY, "BGR", "420")
        self._db("INSERT INTO frames VALUES (?, ?, ?)", index, frame.time_s, jpeg)
        self.count = index + 1

    def _reworded(self, error: Exception) -> str:
        """People know a video that they chose in the page by its name, not by our copy's."""
        return cause(error).replace(str(self._source), self._name)
