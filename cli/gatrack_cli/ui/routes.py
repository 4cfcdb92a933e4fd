"""What the page asks and changes of one video."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Body, Depends, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, FiniteFloat

from gatrack import Box, Points
from gatrack_cli.ui.export import Format, export
from gatrack_cli.ui.library import Library, Work
from gatrack_cli.ui.project import SURE_SCORE, describe

router = APIRouter(prefix="/api/videos/{key}")


async def _library(request: Request) -> Library:
    library: Library = request.app.state.library
    return library


TheLibrary = Annotated[Library, Depends(_library)]


def _work(key: str, library: TheLibrary) -> Iterator[Work]:
    with library.using(key) as work:
        yield work


TheWork = Annotated[Work, Depends(_work)]
Number = Annotated[int, Query(ge=0, lt=2**31)]


class NewMark(BaseModel):
    frame: int
    target: int | None = None
    box: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | None = None
    positive: list[tuple[FiniteFloat, FiniteFloat]] = []
    negative: list[tuple[FiniteFloat, FiniteFloat]] = []


@router.get("")
def state(work: TheWork, library: TheLibrary) -> Response:
    frames, project, tracker = work.frames, work.project, work.tracker
    # Read first, so that what is called finished comes with all that it made.
    is_reading, is_running, revision = frames.is_reading, tracker.is_running, project.revision
    targets: dict[int, dict[str, Any]] = {
        target: {"id": target, "label": label, "marks": [], "left": 0}
        for target, label in project.labels().items()
    }
    for span in project.spans():
        if target := targets.get(span.target):
            target["marks"].append({"frame": span.start, **describe(span.shape)})
            target["left"] += span.frames_left(frames.count)
    undo, redo = project.history()
    return JSONResponse(
        {
            "name": work.name,
            "width": frames.width,
            "height": frames.height,
            "rate": frames.frame_rate,
            "count": frames.count,
            "expected": frames.expected_count if is_reading else None,
            "reading": is_reading,
            "problem": frames.problem,
            "model": {"name": library.info.model, "clicks": library.info.point_starts},
            "sure": SURE_SCORE,
            "revision": revision,
            "targets": list(targets.values()),
            "undo": undo,
            "redo": redo,
            "run": {
                "active": is_running,
                "started": tracker.has_run,
                "target": tracker.target,
                "outage": tracker.outage if is_running else None,
                "frame_s": tracker.frame_s,
                "frame": tracker.frame,
                "problem": tracker.problem,
            },
        }
    )


@router.delete("")
def forget(key: str, library: TheLibrary) -> None:
    library.forget(key)


@router.post("/leave")
def leave(key: str, library: TheLibrary) -> None:
    library.leave(key)


@router.get("/frames/{index}")
def frame(work: TheWork, index: int) -> Response:
    """A line of JSON and then the JPEG: in one answer, a picture cannot get another's boxes."""
    jpeg = work.frames.jpeg(index)
    objects = [
        {
            "target": int(seen.id),
            "box": seen.box,
            "score": seen.score,
            "mask": seen.run_lengths and seen.run_lengths.counts,
        }
        for seen in work.project.results(index, index).get(index, {}).values()
    ]
    facts = json.dumps({"index": index, "time": work.frames.time_s(index), "objects": objects})
    return Response(facts.encode() + b"\n" + jpeg, media_type="application/octet-stream")


@router.get("/scores")
def scores(work: TheWork, first: Number, last: Number, size: Number) -> Response:
    return JSONResponse(work.project.scores(first, last, max(size, 1)))


@router.get("/doubts")
def doubts(work: TheWork) -> list[tuple[int, int]]:
    return work.project.doubts()


@router.post("/marks")
def mark(work: TheWork, library: TheLibrary, new: NewMark) -> dict[str, int]:
    shape = Box(*new.box) if new.box else Points(new.positive, new.negative)
    seen = work.tracker.preview(new.frame, shape, library.info.masks)
    if new.box and seen.box:
        shape = seen.box
    return {"target": work.project.mark(new.target, new.frame, shape, seen)}


@router.post("/targets/{target}/end")
def end(work: TheWork, target: int, frame: Number) -> None:
    work.frames.check(frame)
    work.project.end(target, frame)


@router.delete("/targets/{target}/marks")
def unmark(work: TheWork, target: int, frame: Number) -> None:
    work.project.unmark(target, frame)


@router.delete("/targets/{target}")
def delete(work: TheWork, target: int) -> None:
    work.project.unmark(target, None)


@router.put("/targets/{target}")
def rename(
    work: TheWork,
    target: int,
    label: Annotated[str, Body(embed=True, max_length=100)],
) -> None:
    work.project.rename(target, label)


@router.post("/history/{direction}")
def travel(work: TheWork, direction: Literal["undo", "redo"]) -> tuple[int, int | None] | None:
    return work.project.travel(-1 if direction == "undo" else 1)


@router.post("/run")
def start(work: TheWork, target: int | None = None) -> None:
    work.tracker.start(target)


@router.delete("/run")
def stop(work: TheWork) -> None:
    work.tracker.stop()


@router.get("/export/{format}")
def download(work: TheWork, format: Format) -> Response:
    name, file = export(work, format)

    def chunks() -> Iterator[str]:
        with file:
            while chunk := file.read(1 << 16):
                yield chunk

    headers = {"Content-Disposition": f"attachment; filename*=utf-8''{quote(name, safe='')}"}
    return StreamingResponse(chunks(), headers=headers, media_type="application/octet-stream")
