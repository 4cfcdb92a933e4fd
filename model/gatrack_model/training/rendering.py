"""Draws a window of each clip's scene, on the device that holds the stock."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gatrack_model.networks.fast.backbone import STRIDE
from gatrack_model.networks.fast.network import CROP_SIZE
from gatrack_model.tracking.crops import PADDING_BGR
from gatrack_model.training.clips import Scene
from gatrack_model.training.stock import CUT_OUT, PICTURE, VACATED, Stock

_BACKGROUND, _BEHIND, _SUBJECT, _FRONT = range(4)


class View(NamedTuple):
    crops: Tensor  # (clips, CROP_SIZE, CROP_SIZE, 3), BGR from 0 to 255
    mask: Tensor  # (clips, nodes), the share of each node's cell that shows the subject
    rivals: Tensor  # And that shows the two passers.
    uncovered: Tensor  # (clips,), the share of the subject in this crop that nothing hides


def render(stock: Stock, scene: Scene, windows: Tensor, boxes: Tensor) -> View:
    """`windows`, and the subjects' `boxes`, are centre and size in the world."""
    steps = (torch.arange(CROP_SIZE, device=windows.device) + 0.5) / CROP_SIZE - 0.5
    x = (windows[:, :1] + windows[:, 2:3] * steps)[:, None, :]
    y = (windows[:, 1:2] + windows[:, 3:] * steps)[:, :, None]

    def within(corners: Tensor) -> Tensor:
        left, top, right, bottom = _scalars(corners)
        return (x > left) & (x < right) & (y > top) & (y < bottom)

    pasted = scene.pasted[:, None, None]
    colours, in_picture = _sample(stock, scene, _BACKGROUND, x, y)
    seen = within(scene.frames) & (pasted | (in_picture > 0))
    (behind, passing), (subject, shape), (front, hiding) = (
        _sample(stock, scene, layer, x, y) for layer in (_BEHIND, _SUBJECT, _FRONT)
    )
    # A subject that stays in its own picture is there already. A faint one still has its mask.
    solid = pasted * scene.opacity[:, _SUBJECT, None, None]
    passing = passing * (1 - shape * ~pasted)
    for layer, alpha in (behind, passing), (subject, shape * solid), (front, hiding):
        colours = [old + alpha * (new - old) for old, new in zip(colours, layer, strict=True)]
    lit = []
    for row, padding in zip(scene.lighting.unbind(1), PADDING_BGR, strict=True):
        blue, green, red, offset = _scalars(row)
        mixed = blue * colours[0] + green * colours[1] + red * colours[2] + offset
        lit.append(torch.where(seen, mixed.clamp(0, 255), padding))
    across, down = _blurring(scene.blur * CROP_SIZE / windows[:, 2:]).unbind(1)
    crops = down[:, None] @ torch.stack(lit, 1) @ across.mT[:, None]

    marked = within(
        torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)
    )
    whole = shape * (marked & seen)
    rivals = torch.maximum(hiding, passing * (1 - shape)) * seen
    maps = functional.avg_pool2d(torch.stack([whole, whole * (1 - hiding), rivals], 1), STRIDE)
    whole, mask, rivals = maps.flatten(2).unbind(1)
    uncovered = (mask.sum(1) + 1e-3) / (whole.sum(1) + 1e-3)
    return View(crops.permute(0, 2, 3, 1).contiguous(), mask, rivals, uncovered)


def _scalars(rows: Tensor) -> tuple[Tensor, ...]:
    """Each column, shaped to go with a clip's pixels."""
    return rows.flatten(1)[..., None, None].unbind(1)


def _sample(
    stock: Stock, scene: Scene, layer: int, x: Tensor, y: Tensor
) -> tuple[list[Tensor], Tensor]:
    """A layer's three colours and its alpha. A background is mirrored where its alpha ends."""
    sightings = scene.sightings[:, layer]
    kind = torch.where(scene.vacated, VACATED, PICTURE) if layer == _BACKGROUND else CUT_OUT
    a, b, c, d, e, f = _scalars(scene.from_world[:, layer])
    lean, taper = _scalars(scene.bends[:, layer])
    down = d * x + e * y + f
    bent = down.clamp(-1, 1)
    across = (a * x + b * y + c) * (1 + taper * bent) + lean * bent * bent

    first, width, height = _scalars(stock.layouts[sightings, kind])
    center_x, center_y, half_width, half_height = _scalars(stock.boxes[sightings, kind])
    column, row = center_x + half_width * across, center_y + half_height * down
    if layer == _BACKGROUND:
        inside = (column > 0) & (column < width) & (row > 0) & (row < height)
        column, row = _mirrored(column, width), _mirrored(row, height)
    column = torch.minimum((column - 0.5).clamp(min=0), width - 1.001)
    row = torch.minimum((row - 0.5).clamp(min=0), height - 1.001)
    left, top = column.floor(), row.floor()
    index = first + (top * width + left).long()
    texels = [stock.texels[at] for at in (index, index + 1, index + width, index + width + 1)]

    def channel(number: int) -> Tensor:
        values = [(texel >> 8 * number & 255).float() for texel in texels]
        upper, lower = (p + (column - left) * (q - p) for p, q in (values[:2], values[2:]))
        return upper + (row - top) * (lower - upper)

    tints = (_scalars(scene.tints[:, layer, :, number]) for number in range(3))
    colours = [
        channel(n) * (gain + slope * bent) + add for n, (gain, slope, add) in enumerate(tints)
    ]
    if layer == _BACKGROUND:
        return colours, inside
    return colours, channel(3) * (scene.opacity[:, layer, None, None].ceil() / 255)


def _mirrored(places: Tensor, length: Tensor) -> Tensor:
    return (places - 2 * length * (places / (2 * length)).round()).abs()


def _blurring(sigmas: Tensor) -> Tensor:
    """A Gaussian blur along one axis, as a matrix for each sigma."""
    steps = torch.arange(CROP_SIZE, device=sigmas.device)
    # The floor keeps the far weights from becoming subnormal numbers, which a CPU is slow with.
    logits = -((steps - steps[:, None]) ** 2) / (2 * sigmas[..., None, None] ** 2 + 0.01)
    return logits.clamp(min=-20).softmax(-1)
