"""Clips for training `fast`: a mark, the frames after it, and where the tracker is made to look.

A clip is a few shots. They are of the target, or of a stranger that has taken its place.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset

from gatrack_model.training import shots
from gatrack_model.training.distributed import SINGLE_PROCESS, World
from gatrack_model.training.recipe import FastRecipe
from gatrack_model.training.repertoire import Floats, Repertoire, Source, count_sightings
from gatrack_model.training.shots import SIZE, Actor, Shot, log_uniform, pick

FRAMES = 7
# The lengths of a clip's shots, negative for a stranger's, and how often each plot is drawn.
_PLOTS = {
    (7,): 0.24,
    (1, 6): 0.27,
    (1, 3, 3): 0.22,
    (1, 2, -2, 2): 0.09,
    (3, -1, -1, 2): 0.05,
    (1, 3, -1, -2): 0.07,
    (1, -1, 2, -1, 2): 0.06,
}
# Data that does not fit on the device is exchanged after so many steps.
_ROUND_STEPS = 1000
_STRETCHES = np.s_[:], np.s_[:], np.s_[:1], np.s_[1:]
_GREY = np.tile([0.114, 0.587, 0.299], (3, 1))


class Scene(NamedTuple):
    """What to draw, for each clip and frame. The layers are those of a `Shot`."""

    sightings: Tensor  # (..., layers)
    from_world: Tensor  # (..., layers, 2, 3)
    bends: Tensor  # (..., layers, 2)
    tints: Tensor  # (..., layers, 3, 3)
    opacity: Tensor  # (..., layers)
    pasted: Tensor
    vacated: Tensor  # Whether the background is without its own object.
    frames: Tensor  # (..., 4)
    lighting: Tensor  # (..., 3, 4)
    blur: Tensor  # (..., 2), in the world's units


class Script(NamedTuple):
    """The truth, and what befalls the tracker. Boxes are centre and size."""

    boxes: Tensor  # The subject's, whole even past the frame's edge.
    takes: Tensor  # The target's.
    is_target: Tensor
    outlined: Tensor  # Whether its mask is more than its box.
    steered: Tensor  # Whether the window is put at `cues`, and not where the tracker expects.
    cues: Tensor  # In the first frame, the mark.
    moves: Tensor  # (..., 2), the velocity that a steered tracker believes in.
    spread: Tensor  # And how far off it has lately been, in sizes.
    lost: Tensor  # Whether a steered tracker has lost the target.
    taught: Tensor  # Whether it takes the cue for the target, as if it had followed it there.
    vagueness: Tensor  # Of the mask that it then remembers.
    widening: Tensor
    shake: Tensor  # (..., 4), added to the window's centre, in sizes, and to its log size.
    forgetful: Tensor  # Whether the frame is passed over as a recent one.


class Clips(NamedTuple):
    scene: Scene
    script: Script
    round: Tensor


class ClipBatches(Dataset[Clips]):
    """Batch n depends on the seed, n and the world, so a resumed run sees what a whole one does."""

    def __init__(
        self, recipe: FastRecipe, sources: list[Source], world: World = SINGLE_PROCESS
    ) -> None:
        self._recipe, self._sources, self._world = recipe, sources, world
        self._all_fit = count_sightings(sources) <= recipe.resident_sightings
        self._latest: dict[int, Repertoire] = {}

    def repertoire(self, round: int) -> Repertoire:
        if round not in self._latest:
            rng = np.random.default_rng((self._recipe.seed, round, self._world.rank))
            self._latest = {round: Repertoire(self._sources, self._recipe.resident_sightings, rng)}
        return self._latest[round]

    def __getitem__(self, step: int) -> Clips:
        rng = np.random.default_rng((self._recipe.seed, step, self._world.rank, 1))
        round = 0 if self._all_fit else step // _ROUND_STEPS
        places = self._world.shard(self._recipe.objects_per_step)
        clips = [_clip(rng, self.repertoire(round)) for _ in places]

        def column(name: str) -> Tensor:
            values = torch.from_numpy(np.stack([clip[name] for clip in clips], 1))
            return values.float() if values.is_floating_point() else values

        scene, script = Scene(*map(column, Scene._fields)), Script(*map(column, Script._fields))
        return Clips(scene, script, torch.tensor(round))


def _clip(rng: Generator, repertoire: Repertoire) -> dict[str, Any]:
    plot = list(_PLOTS)[rng.choice(len(_PLOTS), p=list(_PLOTS.values()))]
    target, palette = shots.cast(rng, repertoire), _palette(rng)
    parts: list[dict[str, Any]] = []
    shot, first, in_sight = None, None, True
    for length in plot:
        actor, count = target, abs(length)
        if length < 0:
            category = repertoire.categories[target.take] if rng.random() < 0.8 else None
            actor = shots.cast(rng, repertoire, category)
        elif shot and not target.pasted and target.take in repertoire.pastable:
            # Now and then it turns up somewhere else altogether.
            actor = target._replace(pasted=rng.random() < 0.25)
        stays = bool(parts and actor.pasted and parts[-1]["pasted"][0] and rng.random() < 0.75)
        change = pick(rng, (0.6, 1, 1, 2, 4)) if shot else 0.5
        shot = shots.film(rng, repertoire, actor, count, shot if stays else None, change, first)
        first = first or shot
        # With few objects, the stranger may be the target itself.
        is_target = length > 0 or actor.take == target.take
        script = _script(rng, shot, is_target, in_sight, len(parts))
        script["takes"] = np.full(count, target.take)
        script["outlined"] = repertoire.outlined[shot.subject.sightings]
        parts.append(_scene(rng, shot, actor, palette, stays) | script)
        in_sight = length > 0
    clip = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    if rng.random() < 0.06:  # A camera switches between day and night.
        switched = (
            slice(rng.integers(1, FRAMES), None)
            if rng.random() < 0.5
            else slice(rng.integers(1, 4))
        )
        clip["lighting"][switched] = _GREY @ clip["lighting"][switched]
    if rng.random() < 0.1:  # It is dark, for part of the clip or all of it.
        clip["lighting"][pick(rng, _STRETCHES)] *= rng.uniform(0.25, 0.6)
    if rng.random() < 0.2:  # The target is small in the frame: all along, at first, or later.
        clip["blur"][pick(rng, _STRETCHES)] += rng.uniform(0.5, 2)
    return clip


def _scene(
    rng: Generator, shot: Shot, actor: Actor, palette: Floats, stays: bool
) -> dict[str, Any]:
    count, layers = len(shot.frames), shot[:4]
    names = "sightings", "to_world", "bends", "tints", "opacity"
    scene = {name: np.stack([getattr(each, name) for each in layers], 1) for name in names}
    to_world = scene.pop("to_world")
    inverse = np.linalg.inv(to_world[..., :2])
    scene["from_world"] = np.concatenate([inverse, -inverse @ to_world[..., 2:]], -1)

    strength = 0.3 if stays else 2.2 if rng.random() < 0.15 else 0.7
    flicker = 1.5 if rng.random() < 0.06 else 0.15
    lights = rng.normal(0, strength, 5) + rng.normal(0, flicker, (count, 5))
    tint = np.exp(0.04 * lights[:, :3] * (palette.max() == 1))
    gain, contrast = np.exp(lights[:, 3:, None] * [[0.18], [0.12]]).swapaxes(0, 1)
    offset = np.tile(115 * gain * (1 - contrast), 3)
    lighting = np.dstack([palette * (gain * contrast * tint)[..., None], offset])
    smear = rng.uniform(0, 3.5, (count, 2)) * (rng.random((count, 2)) < 0.06)
    pasted = np.full(count, actor.pasted)
    return scene | {
        "pasted": pasted,
        "vacated": np.full(count, shot.vacated),
        "frames": shot.frames,
        "lighting": lighting,
        "blur": smear,
    }


def _script(
    rng: Generator, shot: Shot, is_target: bool, in_sight: bool, index: int
) -> dict[str, Any]:
    """A shot's first frame is steered, since it follows a gap. The others are up to the tracker."""
    boxes, count = shot.subject.boxes, len(shot.frames)
    shaking = pick(rng, (0.01, 0.01, 0.02, 0.05, 0.1, 0.22))
    shake = rng.normal(0, (shaking, shaking, 0.08, 0.08), (count, 4))
    shake[:, :2] += rng.normal(0, 0.45, (count, 2)) * (rng.random((count, 1)) < 0.05)
    shake[:, 2:] += rng.normal(0, 0.08, (count, 1))
    course, cues, steered = boxes, boxes.copy(), np.arange(count) == 0
    lost, taught = np.zeros((2, count), bool)
    vagueness = rng.random(count) ** 2
    widening = np.where(rng.random(count) < 2 * shaking, rng.uniform(1, 1.8, count), 1)

    def search_afar(frame: int) -> None:
        """It may have come back larger or smaller, too."""
        lost[frame] = True
        if rng.random() < 0.5:
            widening[frame] = log_uniform(rng, 1.3, 3.3) if rng.random() < 0.85 else 0.7
        shake[frame, :2] = rng.uniform(-1, 1, 2) * pick(rng, (0.15, 0.9)) * widening[frame]

    if index == 0:  # Some users cut a mark off at the frame's edge, and others do not.
        if rng.random() < 0.5:
            near = np.maximum(boxes[0, :2] - boxes[0, 2:] / 2, shot.frames[0, :2])
            far = np.minimum(boxes[0, :2] + boxes[0, 2:] / 2, shot.frames[0, 2:])
            cues[0] = *(near + far) / 2, *(far - near)
        cues[0] += rng.normal(0, 0.015, 4) * np.tile(cues[0, 2:], 2)
    elif not in_sight or rng.random() < (0.25 if is_target else 0.5):
        search_afar(0)
    elif is_target and _is_plain_to_see(shot):
        taught[0] = True
        if rng.random() < 0.22 and count > 2:  # It has drifted, and must come back or give up.
            drift = min(rng.uniform(0.3, 1.6), 1)
            cues[0] += drift * (shot.decoys[0] - cues[0])
            cues[0, 2:] *= np.exp(abs(rng.normal(0, (0.25, 0.1))))
            course = shot.decoys
        elif (
            rng.random() < 0.4
        ):  # Its box has swollen or shrunk. Only the mark tells the right size.
            sizes = cues[0, 2:] * np.exp(rng.normal(0.08, 0.17) + rng.normal(0, 0.17, 2))
            cues[0] = *cues[0, :2] + (sizes - cues[0, 2:]) * rng.uniform(-0.5, 0.5, 2), *sizes
            vagueness[0] = rng.uniform(0.7, 1)
    if count > 2 and rng.random() < 0.3:  # A search for a lost target meets something else.
        frame = int(rng.integers(2, count))
        cues[frame], steered[frame] = shot.decoys[frame], True
        search_afar(frame)

    moves = np.gradient(course[:, :2], axis=0) if count > 1 else np.zeros((1, 2))
    known = taught[:, None] * rng.uniform(0.5, 1.1)
    pace = np.linalg.norm(moves, axis=1) / SIZE
    return {
        "boxes": boxes,
        "is_target": np.full(count, is_target),
        "steered": steered,
        "cues": cues,
        "moves": moves * known,
        "spread": np.where(lost, log_uniform(rng, 0.3, 3), 1.3 * shaking + 0.3 * pace),
        "lost": lost,
        "taught": taught,
        "vagueness": vagueness,
        "widening": widening,
        "shake": shake,
        "forgetful": rng.random(count) < 0.2,
    }


def _is_plain_to_see(shot: Shot) -> bool:
    """In its first frame: whether the subject's centre is in the frame, and not behind a passer."""
    center, front, frame = shot.subject.boxes[0, :2], shot.front.boxes[0], shot.frames[0]
    hidden = shot.front.opacity[0] and (abs(center - front[:2]) < 0.35 * front[2:]).all()
    return bool(not hidden and (frame[:2] < center).all() and (center < frame[2:]).all())


def _palette(rng: Generator) -> Floats:
    """Colours for all of a clip, so that no object can be learned by heart."""
    choice = rng.random()
    if choice < 0.1:
        return _GREY
    return np.eye(3)[rng.permutation(3)] if choice < 0.35 else np.eye(3)
