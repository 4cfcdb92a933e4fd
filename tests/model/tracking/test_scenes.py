"""A cut to another scene, with a network that would take any stranger for the target."""

import itertools

import cv2
import numpy as np
import pytest

from gatrack import Box, MoveTarget, SetTarget
from tracking import FAST, scripted

LIKELY, CERTAIN = (64, 64, 52, 52, 0.97), (64, 64, 52, 52, 0.999)
MARK = (300, 150, 40, 40)


def scene(seed):
    rng = np.random.default_rng(seed)
    cells = rng.normal(rng.uniform(60, 200, 3), 40, (36, 64, 3)).clip(0, 255).astype(np.uint8)
    return cv2.resize(cells, (640, 360), interpolation=cv2.INTER_CUBIC)


def states(driven, frame, edits=()):
    return [target.state for target in driven.track(frame, edits).results.values()]


@pytest.mark.parametrize("seed", range(5))
def test_a_target_is_lost_in_another_scene_until_its_own_returns(seed):
    driven = scripted(FAST, [MARK], itertools.repeat(LIKELY), pixels=scene(seed))
    assert [states(driven, scene(seed + 10)) for _ in range(5)] == [["lost"]] * 5
    assert states(driven, scene(seed)) == ["tracking"]


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: np.roll(frame, 250, 1),
        lambda frame: np.roll(frame // 4, 40, 1),
        lambda frame: cv2.cvtColor(cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR),
    ],
)
def test_a_pan_or_a_change_of_light_is_no_cut(change):
    driven = scripted(FAST, [MARK], itertools.repeat(LIKELY), pixels=scene(0))
    assert states(driven, change(scene(0))) == ["tracking"]


def test_certainty_or_a_hint_carries_a_target_over_a_cut():
    for answer, edits in (CERTAIN, ()), (LIKELY, [MoveTarget("0", (320, 170))]):
        driven = scripted(FAST, [MARK], itertools.repeat(answer), pixels=scene(0))
        assert states(driven, scene(10), edits) == ["tracking"]


def test_a_mark_in_the_new_scene_does_not_bring_the_old_targets_back():
    driven = scripted(FAST, [MARK], itertools.repeat(LIKELY), pixels=scene(0))
    driven.track(scene(10), [SetTarget("1", Box(20, 20, 40, 40))])
    assert states(driven, scene(10)) == ["lost", "tracking"]
