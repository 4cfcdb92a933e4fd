"""HDR and wide-gamut colours, as an ordinary BT.709 screen shows them."""

from functools import cache
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.ImageFilter import Color3DLUT

from gatrack._sources.levels import Pixels

# The numbers that video files give these transfer curves and primaries.
_PQ, _HLG, _BT2020, _UNSPECIFIED = 16, 18, 9, 2
_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000
_GAMMA = 2.4
# Light above this share of white is compressed, to make room for the highlights.
_KNEE = 0.7
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
_TABLE_SIDE = 52


def needs_mapping(curve: int, primaries: int) -> bool:
    return curve in (_PQ, _HLG) or primaries == _BT2020


def to_bt709(pixels: Pixels, curve: int, primaries: int) -> Pixels:
    return np.array(PIL.Image.fromarray(pixels).filter(_table(curve, primaries)))


@cache
def _table(curve: int, primaries: int) -> Color3DLUT:
    """From BGR to BGR. Pillow's tables run through the first channel fastest."""
    steps = np.linspace(0, 1, _TABLE_SIDE)
    light = _light(np.stack(np.meshgrid(steps, steps, steps, indexing="ij"), -1), curve)
    if primaries in (_BT2020, _UNSPECIFIED):
        light = (light @ _BT2020_TO_BT709.T).clip(0)
    if curve in (_PQ, _HLG):
        # All three channels are dimmed alike, which keeps the hue.
        peak = light.max(-1, keepdims=True).clip(_KNEE)
        over = (peak - _KNEE) / (1 - _KNEE)
        light *= (_KNEE + (1 - _KNEE) * over / (1 + over)) / peak
    shown = light.clip(0, 1)[..., ::-1] ** (1 / _GAMMA)
    return Color3DLUT(_TABLE_SIDE, shown.astype(np.float32).ravel())


def _light(signal: NDArray[Any], curve: int) -> NDArray[Any]:
    """RGB as a share of white, by the curves of BT.2100."""
    if curve == _PQ:
        power = signal ** (1 / 78.84375)
        share = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
        return np.asarray(share ** (1 / 0.1593017578125) * 10_000 / _WHITE_NITS)
    if curve == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        gain = (scene @ _BT2020_LUMINANCE)[..., None] ** 0.2
        return np.asarray(scene * gain * _HLG_PEAK_NITS / _WHITE_NITS)
    return np.asarray(signal**_GAMMA)
