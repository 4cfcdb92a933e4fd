"""What association costs beside the network, for 100 targets and 100 detections on one core."""

import time
from collections import Counter
from unittest.mock import patch

import numpy as np

import gatrack
from gatrack_model.backends.backend import Backend
from gatrack_model.decoding.images import Picture

FRAMES = 20
spent: Counter[str] = Counter()


def timed(name, function):
    def call(*arguments):
        began = time.thread_time()
        try:
            return function(*arguments)
        finally:
            spent[name] += time.thread_time() - began

    return call


def main() -> None:
    """All of a frame's time but the network's and the crops' is counted against association."""
    rng = np.random.default_rng(0)
    ground = rng.integers(0, 256, (135, 240, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    corners = np.array([(200 + 150 * x, 40 + 100 * y) for x in range(10) for y in range(10)])

    def frame(number):
        places = corners + rng.normal((2 * number, 0), 1, corners.shape)
        found = [gatrack.Detection((*place, 40, 80), 0.9) for place in places]
        return gatrack.Frame(np.roll(ground, 2 * number, 1), detections=found)

    with (
        gatrack.LocalClient(device="cpu", threads=1) as client,
        client.start_session(frame(0)) as session,
        patch.object(Backend, "run", timed("network", Backend.run)),
        patch.object(Picture, "cut", timed("crops", Picture.cut)),
    ):
        for number in range(1, FRAMES + 1):
            result = timed("all", session.update)(frame(number))
            assert (len(result.targets), result.started) == (100, ())
    spent["the rest"] = spent.pop("all") - spent["network"] - spent["crops"]
    for name, seconds in spent.items():
        share = seconds / spent["network"]
        print(f"{name:8} {1000 * seconds / FRAMES:7.1f} ms a frame  {share:6.1%} of the network's")


if __name__ == "__main__":
    main()
