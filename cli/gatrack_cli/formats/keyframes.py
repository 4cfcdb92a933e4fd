"""The `--keyframes` file: a CSV or CVAT's XML, whose rows add, correct and remove targets."""

from dataclasses import dataclass, field
from operator import mul
from pathlib import Path
from unicodedata import normalize

from gatrack import Box, InvalidBoxError
from gatrack.errors import FileError
from gatrack.geometry import visible_part
from gatrack_cli.formats.cvat_xml import read_cvat_xml
from gatrack_model.formats.box_tables import read_rows

_MAX_NAME_LENGTH = 128


@dataclass
class Keyframes:
    path: Path | None = None
    boxes: dict[int, dict[str, Box | None]] = field(default_factory=dict)
    """By frame and then by target. None removes the target."""
    labels: dict[str, str] = field(default_factory=dict)
    """For every target that the file names."""
    size: tuple[int, int] | None = None
    """Of the picture that the boxes were drawn on, if the file says."""

    @property
    def marked_frames(self) -> list[int]:
        return sorted(frame for frame, boxes in self.boxes.items() if any(boxes.values()))

    def fit(self, width: int, height: int, stored_size: tuple[int, int] | None) -> None:
        """Brings CVAT's boxes to square pixels, and checks that all boxes are in the picture."""
        if self.size not in (None, (width, height)):
            if not stored_size or self.size != stored_size:
                raise FileError(f"{self.path} is for a video of another size than {width}x{height}")
            scales = (width / stored_size[0], height / stored_size[1]) * 2
            for boxes in self.boxes.values():
                boxes |= {name: Box(*map(mul, box, scales)) for name, box in boxes.items() if box}
        for frame, boxes in self.boxes.items():
            for target, box in boxes.items():
                try:
                    if box:
                        visible_part(box, width, height)
                except InvalidBoxError as error:
                    where = f"{self.path}, frame {frame}, target {target}"
                    raise FileError(f"{where}: {error}") from error


def read_keyframes(path: Path, other_targets: list[str]) -> Keyframes:
    """`other_targets` are marked on the command line, and the file may correct or remove them."""
    keyframes = Keyframes(path)
    marked = set(other_targets)
    removals: dict[str, int] = {}
    spellings: dict[str, str] = {}
    is_cvat = path.suffix.lower() == ".xml"
    keyframes.size, rows = read_cvat_xml(path) if is_cvat else (None, read_rows(path))
    for line, (frame, target, box, label) in rows:
        try:
            if not 0 < len(target) <= _MAX_NAME_LENGTH:
                raise ValueError(f"a target needs a name of 1 to {_MAX_NAME_LENGTH} characters")
            plain = normalize("NFKC", target).casefold().rstrip(".")
            if (other := spellings.setdefault(plain, target)) != target:
                raise ValueError(f"{other!r} and {target!r} look like one target; spell them alike")
            if keyframes.boxes.setdefault(frame, {}).setdefault(target, box) != box:
                raise ValueError(f"target {target!r} has another row for frame {frame}")
            known = keyframes.labels[target] = keyframes.labels.get(target) or label
            if label and label != known:
                raise ValueError(f"target {target!r} is labelled both {known!r} and {label!r}")
        except ValueError as error:
            raise FileError(f"{path}, line {line}: {error}") from error
        if box:
            marked.add(target)
        else:
            removals.setdefault(target, line)
    for target, line in removals.items():
        if target not in marked:
            raise FileError(f"{path}, line {line}: target {target!r} has no box in any frame")
    if not keyframes.boxes:
        raise FileError(f"{path} has no rows under its header")
    return keyframes
