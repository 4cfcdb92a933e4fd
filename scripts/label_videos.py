"""Model-labels the objects in videos, as outlines for training `fast`.

    python scripts/label_videos.py labels.jsonl VIDEO... && xz labels.jsonl

A detector marks the objects at the start of each stretch of a video, and `accurate` follows them.
A track is kept if following its last box backwards gives the same boxes. Each line of the output is
one stretch, so the same command resumes a run. The detector needs `pip install timm`.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from transformers import pipeline

import gatrack
from gatrack.video import Pixels
from gatrack_model.formats.hub import REVISIONS

DETECTOR = "facebook/detr-resnet-50"
STRIDE, STRETCH = 4, 10
MOST_STRETCHES, MOST_OBJECTS = 4, 3
MIN_SIZE, MIN_AGREEMENT = 20, 0.7
MOVING = {"person", "bicycle", "car", "motorcycle", "bus", "truck", "boat", "airplane", "train"}
MOVING |= {"bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "sports ball"}


def stretches(video: Path) -> Iterator[dict[int, Pixels]]:
    frames = [frame.pixels for frame in gatrack.open_video(str(video)).frames]
    count = min(max(len(frames) // (STRIDE * STRETCH), 1), MOST_STRETCHES)
    for first in range(0, len(frames) - count + 1, len(frames) // count):
        yield {n: frames[n] for n in range(first, len(frames), STRIDE)[:STRETCH]}


def marks(detector: Any, pixels: Pixels) -> list[tuple[str, gatrack.Box]]:
    """The largest objects that may move, unless they fill the picture."""
    with torch.autocast("cpu"):
        found = detector(Image.fromarray(pixels[..., ::-1]), threshold=0.9)
    picture, objects = gatrack.Box(0, 0, *pixels.shape[1::-1]), []
    for each in found:
        box = gatrack.Box.from_xyxy(*each["box"].values()).intersection(picture)
        if each["label"] in MOVING and box and MIN_SIZE**2 < box.area < 0.45 * picture.area:
            objects.append((each["label"], box))
    return sorted(objects, key=lambda each: -each[1].area)[:MOST_OBJECTS]


def follow(
    client: gatrack.LocalClient, frames: list[Pixels], box: gatrack.Box
) -> list[gatrack.Result]:
    with client.start_session(frames[0], box, masks=True) as session:
        return [session.first_result, *map(session.update, frames[1:])]


def outlines(
    client: gatrack.LocalClient, frames: list[Pixels], box: gatrack.Box
) -> list[list[list[int]]] | None:
    """Each frame's polygons, or None if the two directions disagree."""
    forwards = follow(client, frames, box)
    while not forwards[-1].box:
        forwards.pop()
    if len(forwards) < 4 or not all(result.box for result in forwards):
        return None
    # Every second frame is enough to show a drift.
    backwards = follow(client, frames[len(forwards) - 1 :: -2], forwards[-1].box)
    for there, back in zip(forwards[::-2], backwards, strict=True):
        if not back.box or back.box.iou(there.box) < MIN_AGREEMENT:
            return None
    return [polygons(result.mask) for result in forwards]


def polygons(mask: Any) -> list[list[int]]:
    contours, _ = cv2.findContours(np.uint8(mask), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    simple = (cv2.approxPolyDP(contour, 0.8, True) for contour in contours)
    return [points.ravel().tolist() for points in simple if len(points) > 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("videos", nargs="+", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    detector = pipeline("object-detection", DETECTOR, revision=REVISIONS[DETECTOR])
    detector.image_processor.size = {"shortest_edge": 360, "longest_edge": 640}
    client = gatrack.LocalClient(model="accurate", threads=1)
    with arguments.output.open("a+", buffering=1) as output:
        output.seek(0)
        done = {(line["video"], line["frames"][0]) for line in map(json.loads, output)}
        for video in arguments.videos:
            for stretch in stretches(video):
                if (str(video), min(stretch)) in done:
                    continue
                frames = list(stretch.values())
                found = [(n, outlines(client, frames, b)) for n, b in marks(detector, frames[0])]
                objects = [{"category": n, "outlines": each} for n, each in found if each]
                line = {"video": str(video), "frames": list(stretch), "objects": objects}
                print(json.dumps(line | {"refused": len(found) - len(objects)}), file=output)


if __name__ == "__main__":
    main()
