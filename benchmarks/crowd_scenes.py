"""Draws crowds with exact labels and a faulty detector's boxes, as MOTChallenge folders."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click
import cv2
import numpy as np

from gatrack import Box

_SPRITE = 96, 40


@dataclass(frozen=True)
class Scene:
    size: tuple[int, int] = 640, 360
    frames: int = 150
    people: int = 12
    """How many are in the picture at a time, on average. They walk in and out at its sides."""
    height: float = 80
    speed: float = 0.04
    """In a person's heights a frame."""
    depth: float = 0.6
    """The share of the picture's height that they walk in. The less, the more they cross."""
    pillar: float = 0
    """The width of an occluder, in a person's heights."""
    noise: float = 0.02
    """The standard deviation of a detection's edges, as a share of its size."""
    missed: float = 0.03
    false: float = 0.1
    """False detections a frame."""


SCENES = {
    "plain": Scene(),
    "small": Scene(people=30, height=24),
    "crossings": Scene(depth=0.1),
    "occluder": Scene(pillar=0.9),
    "low-rate": Scene(speed=0.2),
    "poor-detector": Scene(noise=0.08, missed=0.25, false=1.5),
    "all-at-once": Scene(people=25, height=32, speed=0.15, pillar=1, noise=0.05, missed=0.15),
}


def write_scene(folder: Path, scene: Scene, seed: int = 0) -> Path:
    rng = np.random.default_rng(seed)
    (folder / "img1").mkdir(parents=True)
    with (folder / "gt.txt").open("w") as truth, (folder / "det.txt").open("w") as found:
        for frame, (pixels, people) in enumerate(_shots(scene, rng), 1):
            cv2.imwrite(str(folder / "img1" / f"{frame:06}.jpg"), pixels)
            for number, box, visible in people:
                print(f"{frame},{number},{_cells(box)},1,1,{visible:.2f}", file=truth)
            for box, score in _detect(scene, people, rng):
                print(f"{frame},-1,{_cells(box)},{score:.2f},-1,-1,-1", file=found)
    return folder


def _shots(scene: Scene, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, list]]:
    """Each frame, with each person's number, box and visible share."""
    width, height = scene.size
    ground = _mottled(rng, height, width, 120)
    reach = 1.4 * scene.speed * scene.height * scene.frames
    count = round(scene.people * (1 + 2 * reach / width))
    walkers = [_walker(scene, rng, rng.uniform(-reach, width + reach)) for _ in range(count)]
    half = round(scene.pillar * scene.height / 2)
    pillar, stone = (
        np.s_[:, width // 2 - half : width // 2 + half],
        _mottled(rng, height, width, 70),
    )
    for frame in range(scene.frames):
        pixels, owners, drawn = ground.copy(), np.zeros((height, width), int), []
        placed = [(number, poses, path[frame]) for number, (poses, path) in enumerate(walkers, 1)]
        for number, poses, box in sorted(placed, key=lambda each: each[2].xyxy[3]):
            if not (shown := box.intersection(Box(0, 0, width, height))):
                continue
            pose = poses[int(frame * scene.speed * 8 + number) % len(poses)]
            sprite = cv2.resize(pose, (box.width, box.height), interpolation=cv2.INTER_AREA)
            left, top, right, bottom = map(int, shown.xyxy)
            part = sprite[top - box.y : bottom - box.y, left - box.x : right - box.x]
            region, solid = np.s_[top:bottom, left:right], part[..., 3] > 127
            pixels[region][solid], owners[region][solid] = part[solid, :3], number
            if shown.area >= box.area / 2:
                drawn.append((number, shown, (sprite[..., 3] > 127).sum()))
        pixels[pillar], owners[pillar] = stone[pillar], 0
        areas = np.bincount(owners.ravel(), minlength=count + 1)
        yield pixels, [(number, box, areas[number] / whole) for number, box, whole in drawn]


def _walker(scene: Scene, rng: np.random.Generator, x: float) -> tuple[list, list[Box]]:
    """A person's poses, and their box in each frame. They weave, and change their pace."""
    tall, time = scene.height * rng.uniform(0.8, 1.2), np.arange(scene.frames) * scene.speed
    pace = rng.choice([-1, 1]) * rng.uniform(0.6, 1.4) * scene.height
    xs = x + pace * (time + 0.3 * np.sin(time + rng.uniform(0, 7)))
    ys = scene.size[1] * (0.5 + scene.depth * rng.uniform(-0.5, 0.5)) - tall / 2
    ys = ys + 0.3 * tall * np.sin(0.5 * time + rng.uniform(0, 7))
    size = round(tall * _SPRITE[1] / _SPRITE[0]), round(tall)
    coat, trousers, skin = ([*colour, 255] for colour in rng.integers(15, 225, (3, 3)).tolist())
    folds, poses = _mottled(rng, *_SPRITE, 128) / 128, []
    for stride in 3, 9, 14, 9:
        pose = np.zeros((*_SPRITE, 4), np.uint8)
        for side in -1, 1:
            cv2.line(pose, (20 + 4 * side, 55), (20 + stride * side, 91), trousers, 9)
        cv2.ellipse(pose, (20, 38), (19, 23), 0, 0, 360, coat, -1)
        cv2.circle(pose, (20, 9), 9, skin, -1)
        pose[..., :3] = (pose[..., :3] * folds).clip(0, 255)
        poses.append(pose)
    return poses, [Box(round(x), round(y), *size) for x, y in zip(xs, ys, strict=True)]


def _detect(scene: Scene, people: list, rng: np.random.Generator) -> Iterator[tuple[Box, float]]:
    """The more hidden a person, the lower the score. One who is mostly hidden is not seen."""
    for _, box, visible in people:
        if visible > 0.3 and rng.random() > scene.missed:
            edges = box.xyxy + rng.normal(0, scene.noise, 4) * np.tile(box[2:], 2)
            yield Box.from_xyxy(*edges), np.clip(0.9 * visible + rng.normal(0, 0.05), 0.1, 1)
    for _ in range(rng.poisson(scene.false)):
        size = scene.height * rng.uniform(0.7, 1.3) * np.array([0.4, 1])
        yield Box(*rng.uniform(0, scene.size - size), *size), rng.uniform(0.1, 0.8)


def _mottled(rng: np.random.Generator, height: int, width: int, level: int) -> np.ndarray:
    noise = rng.normal(0, 14, (height // 8, width // 8, 1)) + rng.normal(
        0, 4, (height // 8, width // 8, 3)
    )
    smooth = cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
    return (level + smooth).clip(0, 255).astype(np.uint8)


def _cells(box: Box) -> str:
    return f"{box.x + 1:.1f},{box.y + 1:.1f},{box.width:.1f},{box.height:.1f}"


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--seed", default=0)
def main(folder: Path, seed: int) -> None:
    """Writes each scene to a new folder in FOLDER, for identities.py or `gatrack eval`."""
    for name, scene in SCENES.items():
        write_scene(folder / name, scene, seed)


if __name__ == "__main__":
    main()
