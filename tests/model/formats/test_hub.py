"""Downloads name a commit."""

import re

import huggingface_hub
import pytest

from gatrack_model.catalog import ACCURATE_REPOSITORY
from gatrack_model.formats import hub, sam_files
from gatrack_model.training.recipe import CgacdRecipe, FastRecipe, SiamGatRecipe


def test_every_default_model_is_pinned():
    recipes = FastRecipe, SiamGatRecipe, CgacdRecipe
    for model in ACCURATE_REPOSITORY, *(r.model_fields["backbone"].default for r in recipes):
        assert re.fullmatch("[0-9a-f]{40}", hub.REVISIONS[model])


@pytest.mark.parametrize(
    ("model", "revisions"),
    [
        (ACCURATE_REPOSITORY, [hub.REVISIONS[ACCURATE_REPOSITORY]] * 2),
        (f"{ACCURATE_REPOSITORY}@abc", ["abc", "abc"]),
        ("someone/else", [None, "newest"]),
    ],
)
def test_a_model_s_files_come_from_one_commit(tmp_path, monkeypatch, model, revisions):
    def download(repository, file, revision):
        asked.append(revision)
        (folder := tmp_path / (revision or "newest")).mkdir(exist_ok=True)
        (folder / file).write_text('{"model_type": "sam2_video"}')
        return folder / file

    asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    assert (sam_files.fetch(model).name, asked) == (revisions[1], revisions)
