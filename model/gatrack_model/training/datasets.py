"""Readers for the datasets that are not folders of sequences: ImageNet's, and ready-made crops."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from gatrack.errors import DatasetError
from gatrack.geometry import Box, Point
from gatrack_model.tracking.crops import search_side
from gatrack_model.training.tracks import Track

# A crop is 511 px, with its object in the middle and the object's context 127 px wide.
_CROP_MIDDLE, _CROP_CONTEXT = Point(255.5, 255.5), 127


def read_imagenet_vid(annotations: Path, images: Path) -> Iterator[Track]:
    """A folder of XML files for each video."""
    for video, files in groupby(_label_files(annotations), lambda file: file.parent):
        objects = defaultdict(list)
        for frame, file in enumerate(files):
            for track_id, box in _objects(file):
                if track_id is None:
                    raise DatasetError(f"{file} has an object with no trackid; is it imagenet-det?")
                objects[track_id].append((frame, f"{file.stem}.JPEG", box))
        folder = images / video.relative_to(annotations)
        yield from (Track(folder, rows) for rows in objects.values())


def read_imagenet_det(annotations: Path, images: Path) -> Iterator[Track]:
    """An XML file for each photo. Its objects are tracks of one frame."""
    for file in _label_files(annotations):
        folder = images / file.parent.relative_to(annotations)
        yield from (Track(folder, [(0, f"{file.stem}.JPEG", box)]) for _, box in _objects(file))


def read_crops(annotations: Path, images: Path) -> Iterator[Track]:
    """The `crop511` form that YouTube-BB is shared in: {video: {track: {frame: box}}}."""
    try:
        for video, tracks in json.loads(annotations.read_bytes()).items():
            for track, frames in tracks.items():
                rows = [
                    (int(frame), f"{int(frame):06}.{track}.x.jpg", box)
                    for frame, label in frames.items()
                    if frame.isdecimal() and (box := _cropped_box(label))
                ]
                yield from [Track(images / video, rows)] if rows else []
    except OSError as error:
        raise DatasetError(f"cannot read {annotations}: {error.strerror}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DatasetError(
            f"{annotations} is not JSON of the form {{video: {{track: {{frame: box}}}}}}: {error!r}"
        ) from error


def _cropped_box(label: Any) -> Box | None:
    """The label is the box in the uncropped frame, or its size. CGACD's lists add a flag."""
    if isinstance(label, dict):
        return _cropped_box(label["bbox"]) if label.get("valid", True) else None
    width, height = Box.from_xyxy(*label)[2:] if len(label) == 4 else label
    if not (width > 0 and height > 0):
        return None
    zoom = 2 * _CROP_CONTEXT / search_side(width, height)
    return Box.from_center(_CROP_MIDDLE, zoom * width, zoom * height)


def _label_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*.xml") if not file.name.startswith("."))


def _objects(file: Path) -> list[tuple[str | None, Box]]:
    corners = [f"bndbox/{name}" for name in ("xmin", "ymin", "xmax", "ymax")]
    try:
        objects = [
            (
                each.findtext("trackid"),
                Box.from_xyxy(*(float(each.findtext(c, "")) for c in corners)),
            )
            for each in ElementTree.parse(file).iterfind("object")
        ]
    except (ElementTree.ParseError, ValueError) as error:
        raise DatasetError(f"{file} is not an ImageNet label file: {error}") from error
    return [(track_id, box) for track_id, box in objects if box.width > 0 and box.height > 0]
