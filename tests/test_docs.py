"""The documentation's examples run, and its tables name everything."""

import re
import subprocess
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from gatrack_cli.commands.demo_clip import FRAME_RATE, HEIGHT, WIDTH
from gatrack_cli.formats.outputs import VideoWriter
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.settings import Settings
from tools import ROOT, tool

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.fixture
def demo(clip, tmp_path, monkeypatch):
    """The current folder holds the first frames of the demo's clip, as a video and as files."""
    monkeypatch.chdir(tmp_path)
    for folder in "gatrack-demo", "frames":
        Path(folder).mkdir()
    movie = VideoWriter(Path("gatrack-demo/clip.mp4"), FRAME_RATE, WIDTH, HEIGHT)
    for index, frame in enumerate(clip.frames[:6]):
        movie.write(frame, index)
        Path(f"frames/{index + 1:04}.jpg").write_bytes(clip.jpegs[index])
    movie.close()


def assert_ends_on_the_ball(output, clip):
    left = re.match(r"5 (?:Box\(x=)?([\d.]+)", output.splitlines()[-1])[1]
    assert float(left) == pytest.approx(clip.ball[5].x, abs=5)


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_follows_the_demo_s_ball(code, process, clip, demo, capsys):
    exec(code.replace("localhost:50051", process.address), {})
    assert_ends_on_the_ball(capsys.readouterr().out, clip)


def test_the_node_program_follows_it_too_and_ends_its_session(served, clip, demo):
    [code] = re.findall(r"```js\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)
    Path("track.js").write_text(code.replace("localhost:50051", served.server.address))
    Path("proto").symlink_to(ROOT / "proto")
    output = subprocess.check_output([tool("grpc-node"), "track.js"], text=True, timeout=60)
    assert_ends_on_the_ball(output, clip)
    assert served.metric("sessions_ended_total", cause="closed") == 1


def test_the_pages_name_only_files_that_exist():
    names = {path.as_posix() for path in ROOT.glob("[!.]*/**/*") if path.suffix in (".py", ".lua")}
    for page in "architecture.md", "performance.md":
        for named in re.findall(r"[\w/]+\.(?:py|lua)\b", (ROOT / "docs" / page).read_text()):
            assert any(name.endswith(f"/{named.lstrip('/')}") for name in names), (page, named)


def test_every_setting_and_metric_is_documented():
    page = (ROOT / "docs" / "server.md").read_text()
    flags = [f"--{name.replace('_', '-')}" for name in Settings.model_fields]
    metrics = [family.name for family in Metrics(CollectorRegistry(), True).registry.collect()]
    rows = re.findall(r"^\| `(\S+?)(?:_total)?` \|", page, re.MULTILINE)
    assert sorted(rows) == sorted(flags + metrics)
