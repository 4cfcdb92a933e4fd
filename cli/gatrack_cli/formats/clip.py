"""What every writer of results is told of the video and its targets."""

import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gatrack import Result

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
    """By target id, and empty for a target without one."""
    stored_size: tuple[int, int] | None = None
    """The video's size before its pixels were made square, which is how CVAT shows it."""
    _numbers: dict[str, int] = field(default_factory=dict, init=False)

    def label(self, target: str) -> str:
        return self.labels.get(target) or DEFAULT_LABEL

    def number(self, target: str) -> int:
        """For formats without names: a numbered target keeps its own, and others take free ones."""
        if target not in self._numbers:
            for name in sorted([*self.labels, target], key=lambda name: not _is_number(name)):
                if name not in self._numbers:
                    taken = set(self._numbers.values())
                    wanted = itertools.count(int(name) if _is_number(name) else 0)
                    self._numbers[name] = next(each for each in wanted if each not in taken)
        return self._numbers[target]


def _is_number(name: str) -> bool:
    return re.fullmatch(r"0|[1-9][0-9]{0,8}", name) is not None
