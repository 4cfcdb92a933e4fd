"""A server's CPU time and memory while one session plays a sequence back and forth."""

from itertools import cycle, islice
from pathlib import Path

import click

import gatrack
from gatrack_cli.commands.bench.meters import MEMORY, read_metrics
from gatrack_model.datasets import find_sequences


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--server", default="localhost:50051", show_default=True)
@click.option("--metrics", default="http://127.0.0.1:9464/metrics", show_default=True)
@click.option("--frames", default=1000, show_default=True)
def main(folder: Path, server: str, metrics: str, frames: int) -> None:
    [sequence] = find_sequences(folder)
    first, *rest = sequence.frames()
    playing, part = cycle(rest + rest[::-1]), frames // 5
    with (
        gatrack.Client(server) as client,
        client.start_session(first, sequence.boxes[0], masks=client.info().masks) as session,
    ):
        for end in range(part, frames + 1, part):
            before = read_metrics(metrics)
            lost = sum(result.box is None for result in session.track(islice(playing, part)))
            after = read_metrics(metrics)
            cpu_ms = 1000 * (after - before)["process_cpu_seconds_total"] / part
            megabytes = after[MEMORY] / 1e6
            print(f"to frame {end:5}  {cpu_ms:6.1f} ms a frame  {megabytes:5.0f} MB  {lost} lost")


if __name__ == "__main__":
    main()
