"""Success plots from the JSON that `gatrack eval` and the benchmarks print."""

import json
from pathlib import Path

import click
from matplotlib import pyplot

from gatrack_model.evaluation.scores import OVERLAP_THRESHOLDS


@click.command()
@click.argument("output", type=click.Path(path_type=Path))
@click.argument("reports", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(output: Path, reports: tuple[Path, ...]) -> None:
    """Each of REPORTS is named DATASET/TRACKER.json."""
    datasets = list(dict.fromkeys(path.parent.name for path in reports))
    trackers = list(dict.fromkeys(path.stem for path in reports))
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, plots = pyplot.subplot_mosaic([datasets], figsize=(5 * len(datasets), 4))
    for path in reports:
        report, plot = json.loads(path.read_text()), plots[path.parent.name]
        label, colour = f"{path.stem} {report['success_auc']:.3f}", f"C{trackers.index(path.stem)}"
        plot.plot(OVERLAP_THRESHOLDS, report["success_curve"], colour, label=label)
        plot.set(title=path.parent.name, xlabel="IoU threshold", ylabel="Share of frames above it")
        plot.set(xlim=(0, 1), ylim=(0, 1))
        plot.legend(loc="lower left")
    figure.savefig(output, bbox_inches="tight", metadata={"Date": None})


if __name__ == "__main__":
    main()
