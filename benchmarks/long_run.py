"""A server's CPU time and memory while one session plays a sequence back and forth."""

import re
import urllib.request
from itertools import cycle, islice
from pathlib import Path

import click

import gatrack
from gatrack_model.sequences import find_sequences


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--server", default="localhost:50051", show_default=True)
@click.option("--metrics", default="http://127.0.0.1:9464/metrics", show_default=True)
@click.option("--frames", default=1000, show_default=True)
def main(folder: Path, server: str, metrics: str, frames: int) -> None:
    def read(name: str) -> float:
        with urllib.request.urlopen(metrics) as response:
            return float(re.search(rf"^{name} (\S+)", response.read().decode(), re.MULTILINE)[1])

    [sequence] = find_sequences(folder)
    first, *rest = sequence.frames()
    playing, part = cycle(rest + rest[::-1]), frames // 5
    with (
        gatrack.Client(server) as client,
        client.start_session(first, sequence.boxes[0], masks=client.info().masks) as session,
    ):
        for end in range(part, frames + 1, part):
            before_s = read("process_cpu_seconds_total")
            lost = sum(result.box is None for result in session.track(islice(playing, part)))
            cpu_ms = 1000 * (read("process_cpu_seconds_total") - before_s) / part
            megabytes = read("process_resident_memory_bytes") / 1e6
            print(f"to frame {end:5}  {cpu_ms:6.1f} ms a frame  {megabytes:5.0f} MB  {lost} lost")


if __name__ == "__main__":
    main()
