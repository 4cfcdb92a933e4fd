"""What every writer of results is told of the video and its targets."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from gatrack import Result, Target

DEFAULT_LABEL = "object"

Write = Callable[[Result], None]


@dataclass
class Clip:
    name: str
    width: int
    height: int
    frame_count: int | None = None
    """Of the whole video. It is read when the table closes, so it may be corrected until then."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """For each marked target by its id, and empty for one without a label."""
    stored_size: tuple[int, int] | None = None
    """The video's size before its pixels were made square, which is how CVAT shows it."""
    detected_labels: Sequence[str] = ()
    """Those that detections may give their targets."""
    _numbers: dict[str, int] = field(default_factory=dict, init=False)

    @property
    def all_labels(self) -> list[str]:
        return [*self.labels.values(), *self.detected_labels]

    def label(self, target: Target) -> str:
        return self.labels.get(target.id) or target.label

    def number(self, target: str) -> int:
        """For formats without names: a numbered target keeps its own, and others take free ones."""
        if target not in self.labels and target.isdecimal():
            return int(target)  # Detected targets are too many to remember.
        if target not in self._numbers:
            for name in sorted([*self.labels, target], key=lambda name: not _is_number(name)):
                if name not in self._numbers:
                    taken = set(self._numbers.values())
                    wanted = itertools.count(int(name) if _is_number(name) else 0)
                    self._numbers[name] = next(each for each in wanted if each not in taken)
        return self._numbers[target]


def _is_number(name: str) -> bool:
    return re.fullmatch(r"0|[1-9][0-9]{0,8}", name) is not None
