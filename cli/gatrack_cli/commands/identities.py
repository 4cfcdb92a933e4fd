"""`gatrack eval` on MOTChallenge folders that have detections."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gatrack import Frame, Result
from gatrack.errors import DatasetError
from gatrack_cli.commands.connect import AnyClient
from gatrack_cli.commands.detecting import Detecting, Room, print_notes
from gatrack_model.datasets.mot import Crowd
from gatrack_model.evaluation.identities import as_rows, count, figures
from gatrack_model.formats.detection_file import DetectionFile


def score_identities(
    client: AnyClient, crowds: list[Crowd], name: Path | None, detecting: Detecting
) -> dict[str, Any]:
    """The object that `gatrack eval --json` prints."""
    with ExitStack() as stack:
        # Every file is checked before the first run, which may take minutes.
        truths = [crowd.truth() for crowd in crowds]
        files = [
            stack.enter_context(detecting.open(_path(crowd, name, len(crowds) == 1)))
            for crowd in crowds
        ]
        for crowd, file in zip(crowds, files, strict=True):
            file.fit(*next(crowd.frames()).shape[1::-1])
        rows, counts = [], []
        for crowd, truth, file in zip(crowds, truths, files, strict=True):
            with tqdm(desc=crowd.name, unit="frame", mininterval=1) as bar:
                tracked = as_rows(_track(client, crowd, file, detecting, bar))
            file.note_end(frames := int(bar.n))
            print_notes(file)
            counts.append(count(truth, tracked))
            rows.append({"name": crowd.name, "frames": frames} | figures(counts[-1:]))
    return {"protocol": "mot-detections", **figures(counts), "videos": rows}


def _path(crowd: Crowd, name: Path | None, alone: bool) -> Path:
    if alone and name and name.is_file():
        return name
    if name and name.is_absolute() and not alone:
        raise DatasetError(f"{name} is one file; name one that is in each video's folder")
    if not (path := crowd.detections(name)):
        raise DatasetError(f"{crowd.footage.parent} has no {name or 'det/det.txt or det.txt'}")
    return path


def _track(
    client: AnyClient, crowd: Crowd, file: DetectionFile, detecting: Detecting, bar: "tqdm[Any]"
) -> Iterator[Result]:
    frames = (Frame(pixels, detections=file.at(n)) for n, pixels in enumerate(crowd.frames()))
    with (
        client.start_session(next(frames), **detecting.settings) as session,
        closing(Room()) as room,
    ):
        for result in chain([session.first_result], session.track(frames)):
            room.watch(result)
            bar.update()
            yield result
