"""The checks of continuity and colour on `fast`'s score."""

from functools import partial

import pytest
import torch

from gatrack_model.formats.thresholds import FastThresholds
from gatrack_model.networks.fast import identity

BOX, YES, NO = torch.tensor([[32.0, 32, 30, 30]]), torch.tensor([[True]]), torch.tensor([[False]])
UNSURE, SURE = torch.tensor([[0.01]]), torch.tensor([[0.9]])
LIMITS = FastThresholds()
first, checked, updated = (
    partial(f, limits=LIMITS) for f in (identity.first, identity.checked, identity.updated)
)


def seen(angle=0.0, colour=(200, 30, 30), background=(0, 90, 0)):
    crop = torch.tensor(background, dtype=torch.uint8).repeat(1, 64, 64, 1)
    crop[:, 17:47, 17:47] = torch.tensor(colour)
    key = torch.tensor([torch.tensor(angle).cos(), torch.tensor(angle).sin()]).expand(1, 2, 1, 2)
    return identity.Seen.of(crop, BOX, key)


def test_a_gradual_change_is_followed_for_a_while_and_a_sudden_one_is_not():
    known, scores = first(seen()), []
    assert checked(UNSURE, known, seen(), YES) == UNSURE
    halfway = torch.tensor([[0.4]])
    known, _ = updated(known, seen(), halfway, halfway, YES)
    assert checked(UNSURE, known, seen(1.0), YES) == UNSURE
    for frame in range(300):
        scores.append(checked(UNSURE, known, seen(frame / 20), YES))
        known, _ = updated(known, seen(frame / 20), UNSURE, scores[-1], YES)
    assert min(scores[:100]) > LIMITS.lose_below > scores[-1]
    assert updated(known, seen(), SURE, SURE, YES)[0].trust == 1


def test_colours_bar_a_return_but_do_not_end_a_track():
    known, recoloured = first(seen()), seen(colour=(30, 30, 200))
    assert checked(SURE, known, recoloured, NO) == 0
    assert checked(SURE, known, recoloured, YES) == SURE
    assert checked(SURE, known, seen(background=(255, 255, 255)), NO) == SURE
    assert checked(UNSURE, known, seen(), NO) == UNSURE


def test_a_dip_in_the_score_is_learned_from_only_once_it_lasts():
    known, dipped, adapted = first(seen()), torch.tensor([[0.45]]), []
    for _ in range(12):
        known, adapts = updated(known, seen(), dipped, dipped, YES)
        adapted.append(bool(adapts))
    assert adapted == [False] * 8 + [True] + [False] * 3


def test_nothing_is_learned_from_a_search_for_a_lost_target():
    known = first(seen())
    after, _ = updated(known, seen(1.0, (30, 30, 200)), SURE, SURE, NO)
    assert after.usual_key == pytest.approx(known.usual_key)
    assert torch.equal(after.usual_colours, known.usual_colours)
