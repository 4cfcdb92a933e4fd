"""Indexes of the training data. Pictures stay on disk until they are drawn."""

import functools
import json
import logging
import lzma
import threading
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, TypeVar

import cv2
import numpy as np

from gatrack._settings import usable_cores
from gatrack.errors import DatasetError, VideoError
from gatrack.geometry import Box
from gatrack.video import list_images, open_video, read_image
from gatrack_model.datasets import Sequence, find_sequences
from gatrack_model.datasets.lists import read_names
from gatrack_model.datasets.mot import Crowd, find_crowds
from gatrack_model.formats.files import replacing
from gatrack_model.training import datasets
from gatrack_model.training.recipe import SequencesSource, StillsSource
from gatrack_model.training.tracks import Polygons, Sighting, Track

logger = logging.getLogger(__name__)

T = TypeVar("T")
Named = TypeVar("Named", Sequence, Crowd)
_MOST_UNREADABLE_IN_A_ROW = 10
# A smaller object in a photo is too blurred and too loosely boxed to learn from.
_MIN_STILL_SIZE = 14
_READERS: dict[str, Callable[[Path, Path], Iterator[Track]]] = {
    "imagenet-vid": datasets.read_imagenet_vid,
    "imagenet-det": datasets.read_imagenet_det,
    "crops": datasets.read_crops,
}


def readable(draw: Callable[[], T]) -> T:
    """Draws again past a bad picture, since a resumed run would meet the same one."""
    for _ in range(_MOST_UNREADABLE_IN_A_ROW):
        try:
            return draw()
        except VideoError as error:
            logger.warning("%s; it is skipped", error)
    return draw()


def read_stills(source: StillsSource, with_polygons: bool = True) -> list[Sighting]:
    logger.info("reading %s", source.annotations)
    try:
        labels = json.loads(source.annotations.read_bytes())
        files = {image["id"]: source.images / image["file_name"] for image in labels["images"]}
        names = {each["id"]: each["name"] for each in labels.get("categories", ())}
        sightings = [
            Sighting(
                files[label["image_id"]],
                Box(*label["bbox"]),
                _polygons(label.get("segmentation")) if with_polygons else (),
                str(names.get(category := label.get("category_id"), category)),
            )
            for label in labels["annotations"]
            if not label.get("iscrowd") and min(label["bbox"][2:]) >= 4
        ]
    except OSError as error:
        raise DatasetError(f"cannot read {source.annotations}: {error.strerror}") from error
    except (KeyError, TypeError, ValueError) as error:
        raise DatasetError(f"{source.annotations} is not COCO-format JSON: {error!r}") from error
    sightings = [sighting for sighting in sightings if sighting.size >= _MIN_STILL_SIZE]
    if not sightings:
        raise DatasetError(f"{source.annotations} has no box of {_MIN_STILL_SIZE} px or more")
    _check_images({sighting.image for sighting in sightings}, source.annotations)
    return sightings


def _polygons(segmentation: object) -> Polygons:
    if not isinstance(segmentation, list):  # Absent, or run-length encoded.
        return ()
    return tuple(np.array(p, np.float32).reshape(-1, 2) for p in segmentation if len(p) >= 6)


def read_tracks(source: SequencesSource, cache: Path) -> list[Track]:
    """Each object's visible frames. Videos are unpacked into `cache`, for random access."""
    logger.info("reading %s", source.annotations or source.folder)
    if source.annotations is None:
        return list(_read_folders(source, cache))
    readers = _READERS | {
        "outlines": functools.partial(_read_outlines, cache=cache, exclude=source.exclude)
    }
    tracks = list(readers[source.format](source.annotations, source.folder))
    if not tracks:
        raise DatasetError(f"{source.annotations} holds no boxes in the format {source.format}")
    _check_images({track[0].image for track in tracks}, source.annotations)
    return tracks


def _check_images(images: set[Path], annotations: Path) -> None:
    for image in images:
        if not image.is_file():
            raise DatasetError(f"{annotations} names {image}, which is missing")


def held_out(source: SequencesSource) -> list[Sequence]:
    """The sequences of single objects that the table excludes."""
    if not source.exclude or source.format != "folders" or find_crowds(source.folder):
        return []
    found = find_sequences(source.folder, source.names)
    kept = {each.name for each in _kept(found, source)}
    return [each for each in found if each.name not in kept]


def _kept(found: list[Named], source: SequencesSource) -> list[Named]:
    if unknown := set(source.exclude) - {each.name for each in found}:
        raise DatasetError(f"cannot exclude {min(unknown)!r}: {source.folder} has no such sequence")
    if not (kept := [each for each in found if each.name not in source.exclude]):
        raise DatasetError(f"every sequence of {source.folder} is excluded")
    return kept


def _images_of(found: list[Named], cache: Path) -> dict[Path, list[Path]]:
    return _listings({each.footage: each.footage.parent.resolve().name for each in found}, cache)


def _read_crowds(crowds: list[Crowd], source: SequencesSource, cache: Path) -> Iterator[Track]:
    if source.names:
        wanted = set(read_names(source.names))
        if missing := wanted - {crowd.name for crowd in crowds}:
            raise DatasetError(
                f"{source.names} names {min(missing)!r}, which {source.folder} lacks"
            )
        crowds = [crowd for crowd in crowds if crowd.name in wanted]
    listings = _images_of(crowds := _kept(crowds, source), cache)
    for crowd in crowds:
        images = listings[crowd.footage]
        crowd.check_count(len(images))
        people = list(crowd.visible_boxes(Box(0, 0, *read_image(images[0]).shape[1::-1])))
        if not people:
            raise DatasetError(f"nobody in {crowd.footage} is ever visible")
        for boxes in people:
            yield Track(images[0].parent, [(n, images[n].name, box) for n, box in boxes.items()])


def _read_folders(source: SequencesSource, cache: Path) -> Iterator[Track]:
    if crowds := find_crowds(source.folder):
        yield from _read_crowds(crowds, source, cache)
        return
    sequences = _kept(find_sequences(source.folder, source.names), source)
    listings = _images_of([each for each in sequences if not each.footage.is_dir()], cache)
    for sequence in sequences:
        images = sequence.images() or sequence.paired(listings[sequence.footage])
        rows = [(n, images[n].name, box) for n, box in enumerate(sequence.boxes) if box]
        if not rows:
            raise DatasetError(f"the target of {sequence.footage} is never visible")
        yield Track(images[0].parent, rows)


def outlined_videos(
    annotations: Path, folder: Path, exclude: tuple[str, ...]
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each video that has objects and is not excluded, with its line of the labels."""
    for line in map(json.loads, lzma.decompress(annotations.read_bytes()).splitlines()):
        video = folder / line["video"]
        if line["objects"] and not set(exclude) & {video.stem, video.parent.name}:
            yield video, line


def _read_outlines(
    annotations: Path, folder: Path, cache: Path, exclude: tuple[str, ...]
) -> Iterator[Track]:
    """What scripts/label_videos.py writes, compressed with xz. Its points are pixels' indexes."""
    try:
        kept = list(outlined_videos(annotations, folder, exclude))
        listings = _listings({video: video.stem for video, _ in kept}, cache)
        for video, line in kept:
            images = listings[video]
            for each in line["objects"]:
                polygons = [tuple(p + 0.5 for p in _polygons(seen)) for seen in each["outlines"]]
                points = map(np.concatenate, polygons)
                boxes = (Box.from_xyxy(*p.min(0) - 0.5, *p.max(0) + 0.5) for p in points)
                rows = [(n, images[n].name, b) for n, b in zip(line["frames"], boxes, strict=False)]
                yield Track(images[0].parent, rows, polygons, each["category"])
    except OSError as error:
        raise DatasetError(f"cannot read {error.filename}: {error.strerror}") from error
    except (lzma.LZMAError, LookupError, TypeError, ValueError) as error:
        raise DatasetError(f"{annotations} is not in the format outlines: {error!r}") from error


def _listings(names: dict[Path, str], cache: Path) -> dict[Path, list[Path]]:
    """The images of each folder or video. One core would keep a GPU waiting for minutes."""
    stopped = threading.Event()

    def listing(footage: Path, name: str) -> list[Path]:
        return list_images(footage if footage.is_dir() else _unpack(footage, name, cache, stopped))

    with ThreadPoolExecutor(usable_cores()) as threads:
        try:
            begun = {threads.submit(listing, *each): each[0] for each in names.items()}
            return {begun[done]: done.result() for done in as_completed(begun)}
        finally:
            stopped.set()  # Ctrl-C or an error must not wait for the end of a long video.
            threads.shutdown(cancel_futures=True)


def _unpack(video: Path, name: str, cache: Path, stopped: threading.Event) -> Path:
    with video.open("rb") as file:  # A video that is replaced needs new frames.
        version = f"{zlib.crc32(file.read(1 << 20)):x}-{video.stat().st_size}"
    folder = cache / f"{name}-{version}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        try:
            with replacing(folder) as draft:
                draft.mkdir()
                for index, frame in enumerate(open_video(str(video)).frames):
                    if stopped.is_set():
                        raise CancelledError
                    _, jpeg = cv2.imencode(".jpg", frame.pixels, (cv2.IMWRITE_JPEG_QUALITY, 92))
                    (draft / f"{index}.jpg").write_bytes(jpeg.tobytes())
        except OSError:
            if not folder.exists():  # If it does, another rank has been quicker.
                raise
    return folder
