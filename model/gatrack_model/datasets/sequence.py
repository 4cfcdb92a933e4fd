"""One target's boxes, and the footage that they belong to."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gatrack._sources.images import Images
from gatrack.errors import DatasetError
from gatrack.geometry import Box
from gatrack.video import Pixels, list_images, open_video
from gatrack_model.formats.ground_truth import Rows


@dataclass(frozen=True)
class Labels:
    """Ground truth as a benchmark's toolkit reads it."""

    rows: Rows
    """As published, including whatever stands in for an absent target."""
    left_out: NDArray[np.bool_]
    frame_size: tuple[int, int] | None = None
    withheld: bool = False
    """Only the first box is published."""


@dataclass(frozen=True)
class Sequence:
    name: str
    footage: Path
    boxes: list[Box | None]
    """None where the target is absent, fully occluded or out of view."""
    benchmark: str = "plain"
    labels: Labels | None = field(default=None, compare=False)
    attributes: tuple[str, ...] = ()
    image_numbers: range | None = None
    """Given where the boxes cover only some of the folder's images."""
    span: range | None = None
    """The frames that the boxes are for, where the footage may have others."""

    def images(self) -> list[Path] | None:
        """The image of each box, or None for a video. Raises if they cannot be paired."""
        if not self.footage.is_dir():
            return None
        images = list_images(self.footage)
        if numbers := self.image_numbers:
            images = [i for i in images if i.stem.isdecimal() and int(i.stem) in numbers]
            if len(images) != len(numbers):
                raise DatasetError(
                    f"{self.name} is images {numbers[0]} to {numbers[-1]} of {self.footage}, "
                    f"but {len(images)} of those {len(numbers)} are there"
                )
        return self.paired(images)

    def paired(self, images: list[Path]) -> list[Path]:
        """Of an image for each frame of the footage, those that the boxes are for."""
        self._check_count(len(images))
        return images[self.span.start : self.span.stop] if self.span else images

    def frames(self) -> Iterator[Pixels]:
        """Raises unless there is exactly one frame per box, as they could not be paired."""
        if images := self.images():
            yield from (each[0] for each in Images(self.footage, images).frames(0, None, False))
            return
        count, span = 0, self.span or range(len(self.boxes))
        video = open_video(self.footage, end=span[-1] if self.span else None)
        for count, frame in enumerate(video.frames, 1):
            if count - 1 in span:
                yield frame.pixels
        self._check_count(count)

    def check_length(self) -> None:
        """Raises as `frames` would, but at once. Only a doubtful count costs a full decode."""
        if not self.images() and not self._fits(open_video(self.footage).frame_count or 0):
            for _ in self.frames():
                pass

    def _fits(self, count: int) -> bool:
        return count >= self.span.stop if self.span else count == len(self.boxes)

    def _check_count(self, count: int) -> None:
        if self.span and not self._fits(count):
            raise DatasetError(
                f"{self.footage} has {count} frames, but labels up to frame {self.span[-1]}"
            )
        if not self._fits(count):
            raise DatasetError(
                f"{self.footage} has {count} frames, but its ground truth has {len(self.boxes)} "
                "boxes; give one line per frame, with 0,0,0,0 where the target is absent"
            )
