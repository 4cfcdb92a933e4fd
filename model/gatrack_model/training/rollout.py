"""Tracks through a batch of clips, so that the network meets its own mistakes.

As in `FrameTracker`, each window follows from the last box, and the recent nodes from the last
sure crop. Here that is one search a frame, for all clips at once, and it never leaves the device.
"""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from gatrack_model.formats.thresholds import FastThresholds
from gatrack_model.networks.fast import steps
from gatrack_model.networks.fast.network import (
    CROP_SIZE,
    Expectation,
    FastNetwork,
    Nodes,
    Recent,
    Template,
    coverage_of,
)
from gatrack_model.networks.operators import ramp
from gatrack_model.tracking.crops import search_side, stretch_for
from gatrack_model.training.clips import Scene, Script
from gatrack_model.training.objective import Truth, area, identity_loss, mask_loss, search_loss
from gatrack_model.training.rendering import View, render
from gatrack_model.training.stock import Stock

Rows = TypeVar("Rows", Scene, Script)
# A clip's frames are several of a camera's apart, so its running means move faster.
_LIMITS = FastThresholds(context=0.6, brightness=0.48, identity_rate=0.4, adapt_above=0.35)
_MOTION_RATE = 0.5


class Belief(NamedTuple):
    """A tracker's idea of its target, in the world's units."""

    box: Tensor
    move: Tensor
    spread: Tensor  # (clips, 1), in sizes
    lost: Tensor  # (clips, 1)

    @staticmethod
    def cued_by(script: Script) -> "Belief":
        return Belief(script.cues, script.moves, script.spread[:, None], script.lost[:, None])


class Sight(NamedTuple):
    """One frame as the tracker gets it, and as it really is."""

    view: View
    truth: Truth
    subject_visible: Tensor
    windows: Tensor
    expected: Expectation
    belief: Belief


def frame_of(rows: Rows, frame: int) -> Rows:
    return type(rows)(*(column[frame].clone() for column in rows))


@torch.no_grad()
def look(stock: Stock, scene: Scene, script: Script, belief: Belief) -> Sight:
    """Places each window, and draws it."""
    cued = Belief.cued_by(script)
    moved = belief._replace(box=belief.box + torch.cat([belief.move, 0 * belief.move], 1))
    belief = Belief(
        *(new.where(script.steered[:, None], old) for new, old in zip(cued, moved, strict=True))
    )
    sizes = belief.box[:, 2:] * script.shake[:, 2:].exp()
    width, height = sizes.chunk(2, 1)
    stretch = stretch_for(width, height)
    side = _LIMITS.context * search_side(width / stretch, height * stretch)
    sides = side * torch.cat([stretch, 1 / stretch], 1)
    centers = belief.box[:, :2] + script.shake[:, :2] * sides / (4 * _LIMITS.context)
    windows = torch.cat([centers, sides * script.widening[:, None]], 1)
    # A diverging network must not send the renderer outside the stock.
    view = render(stock, scene, windows.nan_to_num(1).clamp(-1e5, 1e5), script.boxes)

    in_frame = _cut(script.boxes, scene.frames)
    in_crop = _cut(
        in_frame, torch.cat([centers - windows[:, 2:] / 2, centers + windows[:, 2:] / 2], 1)
    )
    share = area(in_crop[:, 2:]) / area(script.boxes[:, 2:])
    # What the crop cuts off cannot be boxed, unlike what something hides.
    visible = ramp(share * view.uncovered, 0.15, 0.35)
    visible = visible * ramp(area(in_crop[:, 2:]) / (area(in_frame[:, 2:]) + 1e-3), 0.3, 0.5)
    boxes = _to_crop(in_frame, windows)
    boxes = torch.cat([boxes[:, :2].clamp(-500, 500), boxes[:, 2:].clamp(min=1)], 1)
    mask = view.mask * script.is_target[:, None]
    weights = 1 - 0.75 * (mask > 0) * ~script.outlined[:, None]
    clear = ramp(share * view.uncovered, 0.65, 0.9)
    truth = Truth(boxes, visible * script.is_target, clear * script.is_target, mask, weights)
    hoped = _to_crop(torch.cat([centers, sizes], 1), windows)
    spread = belief.spread * CROP_SIZE / (4 * _LIMITS.context * script.widening[:, None])
    expected = Expectation(hoped, spread, (~belief.lost).float())
    belief = belief._replace(box=torch.cat([belief.box[:, :2], sizes], 1))
    return Sight(view, truth, visible, windows, expected, belief)


def mark(network: FastNetwork, sight: Sight) -> tuple[Template, Recent, Tensor]:
    """And the loss of each mark's mask."""
    template, recent, logits = steps.learn(
        network, steps.brightened(sight.view.crops, _LIMITS), sight.expected.box
    )
    # As tensors of its own, it is like any later one, which spares a second compilation.
    recent = Recent(*(part.clone(memory_format=torch.contiguous_format) for part in recent))
    return template, recent, 2 * mask_loss(logits.float(), sight.truth)


def search(
    network: FastNetwork, template: Template, recent: Recent, sight: Sight, script: Script
) -> tuple[Recent, Belief, Tensor, Tensor]:
    """What the tracker then remembers and believes, and each crop's loss and figures."""
    view, truth, belief = sight.view, sight.truth, sight.belief
    nodes = network.encode(steps.brightened(view.crops, _LIMITS))
    candidates = network.locate(nodes, template, recent, sight.expected)
    finding = network.decide(nodes, template, recent, sight.expected, candidates)
    loss, counts = search_loss(candidates, finding, truth, network.positions)

    loss = loss + 0.3 * sight.subject_visible * _identity_loss(
        network, nodes, template, sight, script
    )

    # A taught tracker has followed its cue for long. Its box is rough, and may be on a decoy.
    taught, cue = script.taught[:, None], _to_crop(belief.box, sight.windows)
    box, score = finding.box.detach(), finding.chance.detach().sigmoid()
    inside = coverage_of(network.positions - cue[:, None, :2], cue[:, None, 2:] / 2)
    # Right or wrong, its mask is some blend of its box and of what that box holds.
    held = torch.where(
        (script.cues == script.boxes).all(1, True), view.mask, view.mask + view.rivals
    )
    mask = (held[..., None] * inside.sqrt()).lerp(0.8 * inside, script.vagueness[:, None, None])
    usable = ~belief.lost & ~script.forgetful[:, None]
    adapt = usable & (finding.clear.detach().sigmoid() > _LIMITS.adapt_above)
    recent = steps.remembered(recent, finding.latest, adapt, _LIMITS)
    recent = steps.chosen(taught, network.recent(nodes, cue, mask), recent)
    box, score = cue.where(taught, box), score.masked_fill(taught, 1)
    return (
        Recent(*map(Tensor.contiguous, recent)),
        _followed(sight, script, box, score),
        loss,
        counts,
    )


def _identity_loss(
    network: FastNetwork, nodes: Nodes, template: Template, sight: Sight, script: Script
) -> Tensor:
    view, offsets = sight.view, network.positions - sight.truth.boxes[:, None, :2]
    subject, rivals = (
        network.identity(nodes.traits, m[..., None], offsets) for m in (view.mask, view.rivals)
    )
    is_other = torch.stack([~script.is_target, view.rivals.sum(1) > 1], 1)
    others = torch.stack([subject, rivals], 1)
    seen = subject.where(script.is_target[:, None], template.identity.detach())
    with torch.autocast(seen.device.type, enabled=False):
        return identity_loss(template.identity, script.takes, seen, others, is_other)


def _followed(sight: Sight, script: Script, box: Tensor, score: Tensor) -> Belief:
    belief, windows = sight.belief, sight.windows
    box = box * (windows[:, 2:] / CROP_SIZE).repeat(1, 2)
    center = box[:, :2] + windows[:, :2] - windows[:, 2:] / 2
    afar = belief.lost & (script.widening[:, None] != 1)
    found = (score > 0.3 + 0.3 * belief.lost) & ~afar
    # What a wide window shows gets a closer look, whatever its score.
    sizes = belief.box[:, 2:].lerp(box[:, 2:], torch.where(afar, 1, 0.6 * score))
    after = torch.cat([center, sizes.clamp(min=4)], 1).where(found | afar, belief.box)
    steady, surprise = found & ~belief.lost, center - belief.box[:, :2]
    error = (
        ((center - windows[:, :2]) / windows[:, 2:]).norm(dim=1, keepdim=True) * 4 * _LIMITS.context
    )
    spread = torch.where(found, 0.2, belief.spread + 0.12)
    spread = belief.spread.lerp(error, _MOTION_RATE / 2).where(steady, spread)
    return Belief(after, belief.move * ~afar + _MOTION_RATE * steady * surprise, spread, ~found)


def _cut(boxes: Tensor, corners: Tensor) -> Tensor:
    near = torch.maximum(boxes[:, :2] - boxes[:, 2:] / 2, corners[:, :2])
    far = torch.minimum(boxes[:, :2] + boxes[:, 2:] / 2, corners[:, 2:])
    return torch.cat([(near + far) / 2, (far - near).clamp(min=0)], 1)


def _to_crop(boxes: Tensor, windows: Tensor) -> Tensor:
    zoom = CROP_SIZE / windows[:, 2:]
    return torch.cat(
        [(boxes[:, :2] - windows[:, :2]) * zoom + CROP_SIZE / 2, boxes[:, 2:] * zoom], 1
    )
