"""Generated footage with known boxes."""

import os
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import cv2

from gatrack_cli.commands.demo_clip import generate_clip

DEV_DATA = Path(os.environ.get("DEV_DATA", Path(__file__).parents[2] / "shared" / "data" / "dev"))


def encode(pixels, suffix=".jpg"):
    return cv2.imencode(suffix, pixels)[1].tobytes()


def without(frame, box):
    """The frame with open water where the box was."""
    x, y, width, height = box
    covered = frame.copy()
    covered[y - 4 : y + height + 4, x - 4 : x + width + 4] = frame[: height + 8, -width - 8 :]
    return covered


def mean_iou(boxes, others):
    return fmean(a.iou(b) if a and b else 0 for a, b in zip(boxes, others, strict=True))


@dataclass
class Clip:
    frames: list
    jpegs: list
    ball: list
    fish: list

    @classmethod
    def generate(cls, length, seed=0):
        frames, boxes = zip(*generate_clip(length, seed), strict=True)
        jpegs = [encode(frame) for frame in frames]
        return cls(list(frames), jpegs, [b["ball"] for b in boxes], [b["fish"] for b in boxes])

    def write_sequence(self, folder, length=None):
        (folder / "img").mkdir(parents=True)
        for number, jpeg in enumerate(self.jpegs[:length], 1):
            (folder / "img" / f"{number}.jpg").write_bytes(jpeg)
        lines = (",".join(map(str, box)) for box in self.ball[:length])
        (folder / "groundtruth_rect.txt").write_text("\n".join(lines))
        return folder
