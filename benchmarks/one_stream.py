"""One JPEG stream through a real server, beside OpenCV's TrackerNano in process. Linux only.

Client, server and peer all share one core, both sides decode the same JPEGs, and they take
turns, so the ratio holds on a busy machine.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import click
import cv2
from peers import create_nano

import gatrack
from gatrack_model.sequences import find_sequences


@click.command()
@click.argument("sequence_folder", type=click.Path(exists=True, path_type=Path))
@click.argument("nano_folder", type=click.Path(exists=True, path_type=Path))
@click.option("--height", default=480, show_default=True)
@click.option("--rounds", default=9, show_default=True)
def main(sequence_folder: Path, nano_folder: Path, height: int, rounds: int) -> None:
    """NANO_FOLDER holds nanotrack_backbone_sim.onnx and nanotrack_head_sim.onnx."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    cv2.setNumThreads(1)
    [sequence] = find_sequences(sequence_folder)
    frames = list(sequence.frames())
    zoom = height / len(frames[0])
    resized = (cv2.resize(f, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA) for f in frames)
    first, *rest = (cv2.imencode(".jpg", f, (cv2.IMWRITE_JPEG_QUALITY, 85))[1] for f in resized)
    box = [round(value * zoom) for value in sequence.boxes[0]]

    def frame_rate(update) -> float:
        began = time.perf_counter()
        for jpeg in rest:
            update(jpeg)
        return len(rest) / (time.perf_counter() - began)

    nano = create_nano(nano_folder)
    command = [sys.executable, "-m", "gatrack_cli", "serve", "--port=0", "--metrics-port=0"]
    ours, theirs = [], []
    with subprocess.Popen([*command, "--device=cpu"], stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(m[1] for line in server.stderr if (m := re.search(r" at (\S+),", line)))
            with gatrack.Client(address) as client:
                for _ in range(rounds):
                    with client.start_session(first, box) as session:
                        ours.append(frame_rate(session.update))
                    nano.init(cv2.imdecode(first, cv2.IMREAD_COLOR), box)
                    theirs.append(
                        frame_rate(lambda j: nano.update(cv2.imdecode(j, cv2.IMREAD_COLOR)))
                    )
            peak_kb = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())
        finally:
            server.terminate()

    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    print(f"gatrack      {median(ours):5.0f} frames/s")
    print(f"TrackerNano  {median(theirs):5.0f} frames/s")
    print(f"ratio        {median(ratios):5.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"server peak  {int(peak_kb[1]) * 1024 / 1e6:5.0f} MB")


if __name__ == "__main__":
    main()
