"""Many sessions at once on one sequence: the batch size, and agreement with a solo run."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import click
import cv2

import gatrack
from gatrack_model.sequences import find_sequences
from gatrack_server.background import background_server
from gatrack_server.settings import Settings


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--sessions", default=12, show_default=True)
def main(folder: Path, sessions: int) -> None:
    [sequence] = find_sequences(folder)
    first, *rest = (cv2.imencode(".jpg", frame)[1] for frame in sequence.frames())
    with background_server(Settings(port=0)) as server, gatrack.Client(server.address) as client:

        def follow(_: int) -> list[gatrack.Result]:
            with client.start_session(first, sequence.boxes[0]) as session:
                return list(session.track(rest))

        def batches() -> float:
            return server.metrics.registry.get_sample_value("gatrack_batch_size_count")

        solo = follow(0)
        before, began = batches(), time.perf_counter()
        with ThreadPoolExecutor(sessions) as threads:
            runs = list(threads.map(follow, range(sessions)))
        steps, seconds = sessions * len(rest), time.perf_counter() - began
        print(f"mean batch size  {steps / (batches() - before):.1f}")
    pairs = [pair for run in runs for pair in zip(run, solo, strict=True)]
    overlaps = (a.box.iou(b.box) if a.box and b.box else a.box == b.box for a, b in pairs)
    print(f"frames a second  {steps / seconds:.0f}")
    print(f"in order         {all(a.frame_id == b.frame_id for a, b in pairs)}")
    print(f"IoU with solo    {fmean(overlaps):.4f}")


if __name__ == "__main__":
    main()
