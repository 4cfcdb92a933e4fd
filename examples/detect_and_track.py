"""Runs a detector on every 10th frame, and counts the objects that cross the picture's middle.

After `gatrack demo`: python examples/detect_and_track.py gatrack-demo/clip.mp4 [HOST:PORT]
"""

import sys

import cv2
import numpy as np
import supervision as sv

import gatrack
from gatrack.integrations.supervision import Tracker

DETECT_EVERY = 10


def detect(pixels) -> sv.Detections:
    """Finds what is not water. Put a real one here: sv.Detections.from_ultralytics(…)."""
    blue, _, red = cv2.split(pixels.astype(np.int16))
    warm = ((red > 200) | (red - blue > 80)).astype(np.uint8)
    _, _, blobs, _ = cv2.connectedComponentsWithStats(warm)
    boxes = [(x, y, x + w, y + h) for x, y, w, h, area in blobs[1:] if area > 600]
    return sv.Detections(np.array(boxes, float).reshape(-1, 4))


def main(video, server=None):
    height, width = next(gatrack.open_video(video).frames).pixels.shape[:2]
    ends = sv.Point(width / 2, 0), sv.Point(width / 2, height)
    line = sv.LineZone(*ends, triggering_anchors=[sv.Position.CENTER])
    client = gatrack.Client(server) if server else gatrack.LocalClient()
    with client, Tracker(client) as tracker:
        for frame in gatrack.open_video(video).frames:
            found = detect(frame.pixels) if frame.index % DETECT_EVERY == 0 else None
            tracked = tracker.update(frame.pixels, found)
            for side, crossed in zip(("right", "left"), line.trigger(tracked), strict=True):
                for target in tracked.tracker_id[crossed]:
                    print(f"frame {frame.index}: target {target} crossed to the {side}")
    print(f"{line.in_count} to the right, {line.out_count} to the left")


if __name__ == "__main__":
    main(*sys.argv[1:])
