"""What each install brings, what each command line asks for, and what works with the least."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement

from clips import mean_iou
from gatrack import Box
from gatrack_cli import extras, main
from gatrack_model.formats.designs import FAMILIES
from gatrack_model.formats.model_file import write_model_file
from tools import ROOT
from videos import write_video

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def brought_by(*names):
    """The packages, and the extras on the way to them."""
    found = set(names)
    for line in [*PROJECT["dependencies"], *(line for name in names for line in EXTRAS[name])]:
        need = Requirement(line)
        found |= brought_by(*need.extras) if need.name == "gatrack" else {need.name}
    return found


def test_only_the_extras_that_say_so_bring_pytorch_or_opencv():
    assert {"torch", "opencv-python-headless"}.isdisjoint(brought_by() | brought_by("ui"))
    with_torch = {name for name in EXTRAS if "torch" in brought_by(name)}
    assert with_torch == {"cuda", "published", "accurate", "train", "dev"}
    assert all("server" in brought_by(name) for name in [*with_torch, "bench"])


def test_the_command_knows_which_extras_include_others():
    included = {name: brought_by(name) & EXTRAS.keys() - {name} for name in EXTRAS.keys() - {"dev"}}
    assert {name: others for name, others in included.items() if others} == extras._INCLUDES


@pytest.fixture
def needed(tmp_path):
    """Asks as `./run` does, of a Python with no packages, on a machine with or without a GPU."""

    def needed(line, gpu=False, **variables):
        if gpu:
            (tmp_path / "nvidia-smi").touch(0o755)
        command = [sys.executable, "-S", ROOT / "scripts/needed_extras.py", *shlex.split(line)]
        environment = {"PATH": str(tmp_path), **variables}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).strip()

    return needed


@pytest.mark.parametrize(
    ("line", "on_a_cpu", "with_a_gpu"),
    [
        ("gatrack --help", "none", "none"),
        ("gatrack demo", "opencv", "opencv"),
        ("gatrack track a.mp4 --start 5 --server host:1", "none", "none"),
        ("gatrack track 0 --server host:1", "opencv", "opencv"),
        ("gatrack track a.mp4 --device=cuda:1", "cuda", "cuda"),
        ("gatrack track a.mp4 --model facebook/sam2.1-hiera-large", "accurate", "accurate"),
        ("gatrack track a.mp4 --model runs/mistyped.safetensors", "opencv", "opencv"),
        ("gatrack ui a.mp4", "opencv ui", "opencv ui"),
        ("gatrack ui --model .", "accurate ui", "accurate ui"),
        ("gatrack serve", "server", "cuda"),
        ("gatrack serve --device cpu", "server", "server"),
        ("gatrack bench", "bench", "bench cuda"),
        ("gatrack convert a.pth", "published", "published"),
        ("gatrack train recipe.toml", "train", "train"),
        (f"python {ROOT}/examples/opencv_switch.py", "server", "cuda"),
        (f"python {ROOT}/examples/detect_and_track.py", "dev", "dev"),
        ("python -m gatrack_cli", "dev", "dev"),
        ("pytest", "dev", "dev"),
    ],
)
def test_a_command_line_gets_what_it_needs(needed, line, on_a_cpu, with_a_gpu):
    assert (needed(line), needed(line, gpu=True)) == (on_a_cpu, with_a_gpu)


def test_variables_count_unless_a_flag_overrides_them(needed):
    assert needed("gatrack demo", GATRACK_DEVICE="cuda") == "cuda"
    assert needed("gatrack serve", GATRACK_MODEL="accurate") == "accurate"
    assert needed("gatrack serve --model fast", GATRACK_MODEL="accurate") == "server"


def test_a_model_file_asks_for_pytorch_unless_it_is_fast(needed, tmp_path):
    for family, design in FAMILIES.items():
        write_model_file(tmp_path / family, design(), {"weight": np.zeros(1)}, {})
        expected = "server" if family == "fast" else "published"
        assert needed(f"gatrack serve --model {family}") == expected
    (tmp_path / "model.pth").write_bytes(b"PK\3\4" + bytes(range(256)))
    assert needed("gatrack serve --model model.pth") == "published"


def test_a_program_that_chooses_its_model_gets_everything(needed, tmp_path):
    (tmp_path / "program.py").write_text("import gatrack, sys\ngatrack.Tracker(model=sys.argv[1])")
    assert needed("python program.py") == "dev"


def test_a_missing_opencv_names_both_cures(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.setattr(main, "import_module", lambda _: __import__("cv2"))
    said = CliRunner().invoke(main.main, "demo").stderr
    assert "needs OpenCV; install your own build, or run: " in said
    assert said.endswith('"gatrack[opencv]"\n')


def with_a_plain_install(code, *arguments):
    absent = ["cv2", "torch", "pydantic"]
    program = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n{code}"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("form", ["video", "jpg", "png", "stack"])
def test_a_plain_install_tracks_through_a_server(process, clip, tmp_path, form):
    frames, source = clip.frames[:4], tmp_path / "frames"
    if form == "video":
        source = write_video(tmp_path / "clip.mp4", frames)
    elif form == "stack":
        deep = [cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY) * np.uint16(16) for frame in frames]
        cv2.imwritemulti(str(source := tmp_path / "stack.tif"), deep)
    else:
        source.mkdir()
        for number, frame in enumerate(frames):
            cv2.imwrite(str(source / f"{number}.{form}"), frame)
    table, movie = tmp_path / "boxes.jsonl", tmp_path / "tracked.mp4"
    flags = [f"--box={','.join(map(str, clip.ball[0]))}", f"--server={process.address}"]
    flags += [f"--output={table}", f"--render={movie}", "--max-side=480"]
    done = with_a_plain_install("import gatrack_cli.__main__", "track", source, *flags)
    assert done.returncode == 0, done.stderr
    boxes = [Box(*json.loads(row)["targets"][0]["box"]) for row in table.read_text().splitlines()]
    assert mean_iou(boxes, clip.ball[:4]) > 0.75
    assert cv2.VideoCapture(str(movie)).get(cv2.CAP_PROP_FRAME_COUNT) == 4


def test_the_sources_that_need_opencv_say_so(tmp_path):
    cv2.imwrite(str(path := tmp_path / "doubles.tif"), np.zeros((4, 4)))
    for source in 0, str(path):
        done = with_a_plain_install(f"import gatrack; next(gatrack.open_video({source!r}).frames)")
        assert 'needs OpenCV; run: pip install "gatrack[opencv]"' in done.stderr.splitlines()[-1]


def test_a_failed_fetch_of_tools_is_tried_again_only_on_request(tmp_path):
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(ROOT / "scripts/install-tools", tmp_path / "scripts")
    for name in (installers := ["micromamba", "apt-get", "npm"]):
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name}; exit 1")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def tried(*flags):
        done = subprocess.run([script, *flags], env=environment, capture_output=True, text=True)
        assert done.returncode == 1
        return done.stdout.split()

    assert [tried("--once"), tried("--once"), tried()] == [installers, [], installers]


def test_a_pack_is_unpacked_once_its_last_part_is_there(tmp_path):
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(ROOT / "scripts/run_packed.py", tmp_path / "scripts")
    (folder := tmp_path / "gpu-pack" / f"python{sysconfig.get_python_version()}").mkdir(
        parents=True
    )
    (folder / "packed.py").write_text(f"print('found')  # {os.urandom(2000).hex()}")
    runpy.run_path(str(ROOT / "scripts/pack_gpu.py"))["split"](folder, "xztar", 1 / 1024)
    last = max(folder.parent.iterdir())
    last.rename(tmp_path / "late")
    command = [sys.executable, script, sys.executable, "-c", "import packed"]
    assert "has 2 of the 3 parts" in subprocess.run(command, capture_output=True, text=True).stderr
    (tmp_path / "late").rename(last)
    assert subprocess.check_output(command, text=True) == "found\n"


@pytest.mark.parametrize(("target", "has_models"), [("cpu", False), ("cuda", True)])
def test_only_the_cuda_image_has_pytorch_and_the_other_models(target, has_models):
    stage = (ROOT / "Dockerfile").read_text().split(f" AS {target}\n")[1].split("FROM")[0]
    brought = brought_by(*re.search(r"whl\)\[(.*)\]", stage)[1].split(","))
    assert "server" in brought
    assert {name in brought for name in ("torch", "published", "accurate")} == {has_models}
    assert ("constraints.txt" in stage) == has_models
