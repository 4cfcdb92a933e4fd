"""A shot: one object over some frames, its background, and what passes before and behind it.

Nothing is drawn here. Places are in a world where the object's size is about `SIZE`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from gatrack_model.training.repertoire import ROUNDED_SQUARE, Floats, Lottery, Repertoire

T = TypeVar("T")
SIZE = 56
# So many cut-outs walk off their own picture, where nothing gives away that they are pasted.
_VACATED_SHARE = 0.6
_SQUARE = np.sign(ROUNDED_SQUARE.round(3))
_WHOLE = np.array([0.0, 0, 1, 1])
_ENDLESS = np.array([-1e5, -1e5, 1e5, 1e5])


class Actor(NamedTuple):
    """An object, as it stays from shot to shot."""

    take: int
    pasted: bool
    """Cut out and moved over another picture, or else left in its own."""
    part: Floats
    """What is marked: its centre and half size, where the object's box reaches from -1 to 1."""
    shape: Floats
    """Its stretch along x and y."""
    tint: Floats
    """(3, BGR): a gain, its change from the top to the bottom, and an offset."""
    opacity: float = 1
    """Below 1 it takes on its background's colours, and is hard to make out."""


class Layer(NamedTuple):
    """A texture in each frame. Its own coordinates are those of `Actor.part`."""

    sightings: NDArray[np.int64]
    to_world: Floats  # (frames, 2, 3)
    bends: Floats  # (frames, 2)
    tints: Floats  # (frames, 3, 3)
    opacity: Floats
    boxes: Floats  # (frames, 4), centre and size


class Shot(NamedTuple):
    background: Layer
    behind: Layer
    subject: Layer
    front: Layer
    vacated: bool
    frames: Floats  # (frames, 4), the corners of what the camera sees
    decoys: Floats  # (frames, 4), the box of what a tracker might take for the subject


def pick(rng: Generator, items: Sequence[T]) -> T:
    return items[int(rng.integers(len(items)))]


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def cast(rng: Generator, repertoire: Repertoire, category: str | None = None) -> Actor:
    """Of that category, if there is one."""
    kinds = repertoire.filmed, repertoire.pasted
    weights = [kind[None].weight if kind else 0 for kind in kinds]
    pasted = rng.random() * sum(weights) < weights[1]
    take = _among(kinds[pasted], category).draw(rng)
    actor = _plain(take, pasted)
    if len(repertoire.takes[take]) == 1 and rng.random() < (0.2 if pasted else 0.45):
        actor = actor._replace(part=_part(rng, repertoire, take))
    elif rng.random() < 0.2:  # A loose or tight box.
        actor = actor._replace(
            part=_WHOLE + rng.normal((0, 0, -0.08, -0.08), (0.06, 0.06, 0.1, 0.1))
        )
    if pasted and rng.random() < 0.08:  # A pole, a pen or a train.
        actor = actor._replace(
            shape=np.exp(pick(rng, (-1, 1)) * rng.uniform(0.5, 1.3, 1) * (1, -1))
        )
    if pasted and rng.random() < 0.2:
        actor = actor._replace(opacity=rng.uniform(0.55, 0.9))
    return actor._replace(tint=_tint(rng, 0.3)) if pasted and rng.random() < 0.3 else actor


def film(
    rng: Generator,
    repertoire: Repertoire,
    actor: Actor,
    count: int,
    earlier: Shot | None,
    change: float,
    marked: Shot | None,
) -> Shot:
    """`change` is how far its pose may differ. The camera of an `earlier` shot stays.

    `marked` is the clip's first shot, unless this one is.
    """
    first_is_marked = marked is None
    heading = rng.normal(0, 0.4) if rng.random() < 0.6 else rng.uniform(0, math.pi)
    speed = pick(rng, (-1, 1)) * SIZE * log_uniform(rng, 0.03, 0.55)
    moves = speed * np.array([math.cos(heading), math.sin(heading)])
    path = (moves + rng.normal(0, 0.1 * abs(speed) + 0.3, (count, 2)).cumsum(0)).cumsum(0)
    # Against the same background it has walked off, but not far, so that its old place shows.
    path -= path[0]
    if earlier:
        offset = rng.normal(0, (1.1 * SIZE, 0.4 * SIZE))
        outside = (offset < earlier.frames[0, :2]) | (offset > earlier.frames[0, 2:])
        path += np.where(outside, -offset, offset)
    subject = _act(rng, repertoire, actor, path, 1, change)
    if actor.pasted:  # The light on it changes as it goes.
        subject.tints[:] *= np.exp(rng.normal(0, 0.12 * min(change, 2)) + rng.normal(0, 0.03, 3))
    background = subject._replace(tints=subject.tints * 0 + _plain(0, False).tint)
    vacated = (
        earlier.vacated
        if earlier
        else actor.pasted and actor.take in repertoire.at_home and rng.random() < _VACATED_SHARE
    )
    if earlier or vacated:
        view = earlier.background if earlier else background._replace(bends=0 * background.bends)
        background = Layer._make(column[:1].repeat(count, 0) for column in view)
    elif actor.pasted:
        background = _background(rng, repertoire, actor, count)
        vacated = background.sightings[0] in repertoire.takes[actor.take]  # If there is no other.
    behind, front = (
        _passer(rng, repertoire, actor, subject.boxes, share, first_is_marked)
        for share in (
            0.6 if actor.pasted else 0.3 * repertoire.outlined[subject.sightings[0]],
            0.55,
        )
    )
    # Failing a rival, a tracker may keep to the place where the subject stood, or one beside it.
    decoys = subject.boxes.copy()
    aside = pick(rng, (-1, 1)) * rng.uniform(1, 2) * np.eye(2)[rng.integers(2)] * decoys[0, 2:]
    decoys[:, :2] = 0 if actor.pasted and (earlier or not marked) else path + aside
    if marked and not actor.pasted and marked.subject.sightings[0] in repertoire.takes[actor.take]:
        stood = _beside(repertoire, subject, marked.subject.sightings[0])
        decoys = stood if abs(stood[0, 0] - path[0, 0]) > 0.5 * stood[0, 2] else decoys
    rivals = [layer.boxes for layer in (behind, front) if layer.opacity[0]]
    rivals += [] if actor.pasted else _neighbours(rng, repertoire, actor, subject)
    if rivals and rng.random() < (0.5 if earlier else 0.7):
        decoys = pick(rng, rivals)
    frame = earlier.frames[0] if earlier else _frame(rng, subject.boxes[0], moves, first_is_marked)
    return Shot(background, behind, subject, front, vacated, np.tile(frame, (count, 1)), decoys)


def _among(lotteries: dict[str | None, Lottery], category: str | None) -> Lottery:
    return lotteries.get(category, lotteries[None])


def _plain(take: int, pasted: bool) -> Actor:
    return Actor(take, pasted, _WHOLE, np.ones(2), np.array([[1.0] * 3, [0] * 3, [0] * 3]))


def _part(rng: Generator, repertoire: Repertoire, take: int) -> Floats:
    """Users mark heads and other parts, and the network must keep to their choice."""
    sighting = repertoire.takes[take][0]
    outline, (width, height) = repertoire.outlines[sighting], repertoire.boxes[sighting, 2:]
    if repertoire.outlined[sighting] and height > 1.3 * width and rng.random() < 0.5:
        half = rng.uniform(0.09, 0.2)
        top = outline[outline[:, 1].argmin(), 0]
        return np.array([top, half - 1, half * height / width * rng.uniform(0.7, 1), half])
    near, far = rng.uniform(-0.2, 0.6, (2, 2))
    return np.concatenate([(near - far) / 2, 1 - (near + far) / 2])


def _tint(rng: Generator, strength: float) -> Floats:
    gain = np.exp(rng.normal(0, strength, 3) + rng.normal(0, strength))
    return np.stack([gain, gain * rng.normal(0, strength, 3).clip(-0.6, 0.6), np.zeros(3)])


def _poses(rng: Generator, count: int, change: float) -> Floats:
    """A rotation, stretch and scale that wander from frame to frame."""
    # Turning widens a box. If every view were turned, the network would learn to widen them all.
    turn = 1 if rng.random() < 0.3 else 0.12
    first = rng.normal(0, (0.25 * turn, 0.075, 0.03)) * change
    pace = np.array([0.06 * turn, 0.02, 0.02]) * pick(rng, (0.3, 1, 2.5))
    steps = rng.normal(0, pace, (count, 3)) + rng.normal(0, pace)
    angle, stretch, scale = (first + steps.cumsum(0) - steps[0]).T
    wide, tall, cos, sin = (
        np.exp(scale + stretch),
        np.exp(scale - stretch),
        np.cos(angle),
        np.sin(angle),
    )
    wide *= -1 if rng.random() < 0.3 * min(change, 1.6) else 1
    return np.stack([cos * wide, -sin * tall, sin * wide, cos * tall], 1).reshape(-1, 2, 2)


def _act(
    rng: Generator, repertoire: Repertoire, actor: Actor, path: Floats, scale: float, change: float
) -> Layer:
    """The actor's part follows the path. A take that runs out is played backwards."""
    count, take = len(path), repertoire.takes[actor.take]
    # The fewer its sightings, the further apart in time they are.
    paces = (0.3, 0.5) if len(take) <= 4 else (1, 1, 2) if len(take) < 20 else (1, 2, 3, 5)
    steps = (pick(rng, paces) * np.arange(count)).astype(int) * pick(rng, (-1, 1))
    last = max(len(take) - 1, 1)
    turns = abs((rng.integers(last + 1) + steps + last) % (2 * last) - last)
    sightings = take[0] + turns % len(take)
    halves = repertoire.boxes[sightings, 2:] / 2 * actor.shape
    zoom = scale * SIZE / (2 * math.sqrt((halves[0] * actor.part[2:]).prod()))
    linear = _poses(rng, count, change * (0.7 if len(take) > 1 else 1)) * zoom * halves[:, None]

    outlines = repertoire.outlines[sightings]
    if actor.part is not _WHOLE:
        outlines = actor.part[:2] + actor.part[2:] * (
            outlines if len(take) > 1 else ROUNDED_SQUARE[None]
        )
    elif actor.pasted and not repertoire.outlined[sightings[0]]:
        outlines = _SQUARE[None]
    # A cut-out leans and tapers, as limbs and cloth move.
    bends = rng.normal(0, 0.08 * change, 2) + rng.normal(0, pick(rng, (0, 0.06, 0.14)), (count, 2))
    bends = bends.clip(-0.4, 0.4) * actor.pasted
    across, down = np.moveaxis(outlines, -1, 0)
    across = (across - bends[:, :1] * down**2) / (1 + bends[:, 1:] * down.clip(-1, 1))
    points = np.stack(np.broadcast_arrays(across, down), -1) @ linear.swapaxes(1, 2)
    near, far = points.min(1), points.max(1)
    to_world = np.concatenate([linear, (path - (near + far) / 2)[..., None]], 2)
    tints = np.tile(actor.tint, (count, 1, 1))
    return Layer(
        sightings,
        to_world,
        bends,
        tints,
        np.full(count, actor.opacity),
        np.hstack([path, far - near]),
    )


def _background(rng: Generator, repertoire: Repertoire, actor: Actor, count: int) -> Layer:
    """A fixed view from near some other object, which is often of the actor's kind."""
    category = repertoire.categories[actor.take] if rng.random() < 0.4 else None
    for _ in range(8):
        take = _among(repertoire.filmed or repertoire.pasted, category).draw(rng)
        sighting = pick(rng, repertoire.takes[take])
        size = math.sqrt(repertoire.boxes[sighting, 2:].prod())
        if size < 90 and repertoire.places[take] != repertoire.places[actor.take]:
            break
    halves = repertoire.boxes[sighting, 2:] / 2 * log_uniform(rng, 0.7, 1.8) * min(1, 90 / size)
    to_world = np.column_stack([np.diag(halves), rng.normal(0, (1.3 * SIZE, 0.6 * SIZE))])
    view: tuple[Any, ...] = sighting, to_world, np.zeros(2), _plain(0, False).tint, 1.0, _WHOLE
    return Layer(*(np.array([column] * count) for column in view))


def _passer(
    rng: Generator,
    repertoire: Repertoire,
    actor: Actor,
    boxes: Floats,
    share: float,
    first_is_marked: bool,
) -> Layer:
    """Something that crosses the subject's way or keeps it company, in this share of shots."""
    count = len(boxes)
    if rng.random() >= share or not (rival := _rival(rng, repertoire, actor)):
        still = np.tile(np.eye(2, 3), (count, 1, 1))
        nothing = np.zeros((count, 2)), np.zeros((count, 3, 3)), np.zeros(count)
        return Layer(np.zeros(count, int), still, *nothing, boxes)
    nearer = log_uniform(rng, 1.2, 2.8) if rng.random() < 0.2 else 1
    scale = nearer * math.exp(rng.normal(0, 0.17)) * math.sqrt(boxes[0, 2:].prod()) / SIZE
    layer = _act(rng, repertoire, rival, np.zeros((count, 2)), scale, 1)
    # Its distance along the way is 1 where the two boxes just touch.
    start = rng.uniform(0.5 if first_is_marked else 0.2, 1.4)
    pace = log_uniform(rng, 0.12, 0.8) if rng.random() < 0.75 else rng.normal(0, 0.05)
    along = start - pace * np.arange(count)
    if rng.random() < 0.15:  # It stops there.
        along = along.clip(min=rng.uniform(0, 0.4))
    angle = rng.normal(0, 0.25) if rng.random() < 0.75 else rng.uniform(0, math.pi)
    way = pick(rng, (-1, 1)) * np.array([math.cos(angle), math.sin(angle)])
    reach = (boxes[0, 2:] + layer.boxes[0, 2:]) / 2
    offsets = along[:, None] * way / abs(way).max() + rng.normal(0, 0.12) * way[::-1]
    layer.boxes[:, :2] = boxes[:, :2] + reach * offsets
    layer.to_world[..., 2] += layer.boxes[:, :2]
    return layer


def _rival(rng: Generator, repertoire: Repertoire, actor: Actor) -> Actor | None:
    choice = rng.random()
    if choice < 0.15:  # A post or a board, cut from any picture. Some are of one flat colour.
        take = (repertoire.filmed or repertoire.pasted)[None].draw(rng)
        board = _plain(take, True)._replace(
            shape=np.exp(rng.uniform(-0.3, 0.9) * np.array([-1, 1]))
        )
        if rng.random() < 0.3:
            board.tint[0], board.tint[2] = 0.1, rng.uniform(0, 200) + rng.uniform(0, 40, 3)
        return None if repertoire.places[take] == repertoire.places[actor.take] else board
    if not repertoire.pasted:
        return None
    if choice < 0.31 and repertoire.outlined[repertoire.takes[actor.take][0]]:
        # Only their places a moment ago tell the faintly tinted twins apart.
        return actor._replace(pasted=True, tint=_tint(rng, rng.uniform(0.05, 0.4)))
    category = repertoire.categories[actor.take] if choice < 0.88 else None
    take = _among(repertoire.pasted, category).draw(rng)
    return None if take == actor.take else _plain(take, True)


def _neighbours(rng: Generator, repertoire: Repertoire, actor: Actor, layer: Layer) -> list[Floats]:
    """The boxes of another of its kind in the same photo, if there is one."""
    takes, categories = repertoire.takes, repertoire.categories
    others = repertoire.neighbours[repertoire.places[actor.take]]
    others = [n for n in others if n != actor.take and categories[n] == categories[actor.take]]
    if not others or len(takes[actor.take]) > 1:
        return []
    return [_beside(repertoire, layer, takes[pick(rng, others)][0])]


def _beside(repertoire: Repertoire, layer: Layer, sighting: int) -> Floats:
    """Where in the world another sighting's box lies, if drawn on this layer's pictures."""
    own, other = repertoire.boxes[layer.sightings], repertoire.boxes[sighting]
    places = np.column_stack([2 * (other[:2] - own[:, :2]) / own[:, 2:], np.ones(len(own))])
    centers = (layer.to_world @ places[..., None])[..., 0]
    return np.hstack([centers, layer.boxes[:, 2:] * other[2:] / own[:, 2:]])


def _frame(rng: Generator, box: Floats, move: Floats, marked: bool) -> Floats:
    """In some shots the subject enters or leaves through one of the frame's edges."""
    frame = _ENDLESS.copy()
    for axis in 0, 1:
        if rng.random() < (0.2, 0.1)[axis]:
            entering = rng.random() < (0.75 if marked else 0.3)
            sign = -1 if (move[axis] > 0) == entering else 1
            gap = rng.uniform(-0.55, 0.3) if entering else rng.uniform(-0.1, 0.6)
            frame[axis + 1 + sign] = box[axis] + sign * (0.5 + gap) * box[axis + 2]
    return frame
