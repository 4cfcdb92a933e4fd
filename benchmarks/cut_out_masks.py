"""Mask accuracy on objects cut out of photos, which move, turn and grow over other photos."""

from pathlib import Path
from statistics import fmean, median

import click
import cv2
import numpy as np
from tqdm import tqdm

import gatrack
from gatrack.video import read_image
from gatrack_cli.commands.connect import connect, server_options
from gatrack_model.training.recipe import StillsSource
from gatrack_model.training.sources import read_stills

WIDTH, HEIGHT = 640, 480


def cut_out(sighting):
    """The photo with the object's polygons as a fourth channel."""
    image = read_image(sighting.image)
    mask = np.zeros(image.shape[:2], np.uint8)
    for polygon in sighting.polygons:
        cv2.fillPoly(mask, [np.round((polygon - 0.5) * 8).astype(np.int32)], 255, shift=3)
    return cv2.merge([image, mask])


def clip(rng, sighting, background, length):
    """Each frame with the object's true mask."""
    cutout = cut_out(sighting)
    scene = cv2.resize(read_image(background), (WIDTH, HEIGHT))
    start, move = rng.uniform((220, 180), (420, 300)), rng.uniform(-8, 8, 2)
    zoom = rng.uniform(100, 200) / max(sighting.box[2:])
    turn, growth = rng.uniform(-2, 2), rng.uniform(0.98, 1.02)
    for index in range(length):
        matrix = cv2.getRotationMatrix2D(sighting.box.center, turn * index, zoom * growth**index)
        matrix[:, 2] += start + move * index - sighting.box.center
        layer = cv2.warpAffine(cutout, matrix, (WIDTH, HEIGHT))
        alpha = layer[..., 3].astype(np.float32) / 255
        yield cv2.blendLinear(layer[..., :3], scene, alpha, 1 - alpha), alpha > 0.5


def iou(mask, truth) -> float:
    return 0.0 if mask is None else (mask & truth).sum() / (mask | truth).sum()


@click.command()
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--objects", default=15, show_default=True, help="From each folder.")
@click.option("--frames", default=8, show_default=True)
@click.option("--seed", default=0, show_default=True)
@server_options
def main(folders, objects, frames, seed, **where: str | None) -> None:
    """Each of FOLDERS has instances.json and images/. The click is the object's deepest pixel."""
    rng, scores = np.random.default_rng(seed), {"box": [], "click": []}
    with connect(**where) as client:
        for folder in folders:
            source = StillsSource(annotations=folder / "instances.json", images=folder / "images")
            sightings = [s for s in read_stills(source) if s.polygons and s.size >= 64]
            for chosen, behind in tqdm(rng.choice(len(sightings), (objects, 2), replace=False)):
                moving = clip(rng, sightings[chosen], sightings[behind].image, frames)
                pictures, truths = zip(*moving, strict=True)
                depth = cv2.distanceTransform(truths[0].view(np.uint8), cv2.DIST_L2, 5)
                row, column = divmod(depth.argmax(), WIDTH)
                marks = {
                    "box": gatrack.RunLengths.encode(truths[0]).box,
                    "click": gatrack.Point(column + 0.5, row + 0.5),
                }
                with client.start_session(pictures[0], marks, masks=True) as session:
                    results = [session.first_result, *session.track(pictures[1:])]
                for name in marks:
                    masks = (result.targets[name].mask for result in results)
                    scores[name].append(fmean(map(iou, masks, truths)))
    for name, ious in scores.items():
        print(f"{name:5}  mean IoU {fmean(ious):.3f}  median {median(ious):.3f}  of {len(ious)}")


if __name__ == "__main__":
    main()
