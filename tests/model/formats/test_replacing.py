"""A file or folder is whole or as it was."""

import os
import subprocess
import sys

import pytest

from gatrack_model.formats.files import DRAFTS, remove_drafts, replacing
from tools import ROOT

KILLED_WRITER = """
import os, pathlib, sys
from gatrack_model.formats.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("half")
    os._exit(0)
"""


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    (path := tmp_path / "model").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["clip.mp4", ".hidden", "n" * 251 + ".mp4"], ids=len)
def test_two_writers_of_one_name_each_leave_a_whole_file(tmp_path, name):
    path = tmp_path / name
    with replacing(path) as slower:
        slower.write_text("slower")
        with replacing(path) as quicker:
            quicker.write_text("quicker")
        assert (slower.suffix, path.read_text()) == (path.suffix, "quicker")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["slower"]


def test_a_folder_appears_whole_and_the_first_one_stays(tmp_path):
    path = tmp_path / "frames"
    with replacing(path) as draft:
        draft.mkdir()
        (draft / "0.jpg").write_text("first")
        assert not path.exists()
    with pytest.raises(OSError, match="not empty"), replacing(path) as draft:
        draft.mkdir(exist_ok=True)
        (draft / "0.jpg").write_text("second")
    assert (list(tmp_path.iterdir()), (path / "0.jpg").read_text()) == ([path], "first")


def test_the_data_is_on_disk_before_it_has_the_name(tmp_path, monkeypatch):
    path, synced = tmp_path / "model", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    with replacing(path) as draft:
        draft.write_text("new")
    assert synced == [(path.stat().st_ino, False)]


def test_a_symlink_is_followed(tmp_path):
    (link := tmp_path / "link").symlink_to("file")
    with replacing(link) as draft:
        draft.write_text("new")
    assert (link.is_symlink(), (tmp_path / "file").read_text()) == (True, "new")


def test_a_pipe_is_written_in_place(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with replacing(pipe) as draft:
            draft.write_text("new")
        assert (pipe.is_fifo(), reader.read()) == (True, "new")


def test_what_a_kill_leaves_is_known_and_removed_by_name(tmp_path):
    for name in "a[1].pt", "a1.pt":
        # Without site-packages, since the module must need the standard library alone.
        command = [sys.executable, "-S", "-c", KILLED_WRITER, tmp_path / name]
        subprocess.run(command, cwd=ROOT / "model", check=True)
    assert [entry.match(DRAFTS) for entry in tmp_path.iterdir()] == [True, True]
    remove_drafts(tmp_path / "a[1].pt")
    assert [draft.name for draft in tmp_path.glob("*/*")] == ["a1.pt"]
