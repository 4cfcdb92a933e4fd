"""The documentation's examples run, and its tables name everything."""

import re
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from gatrack_cli.commands.demo_clip import FRAME_RATE, HEIGHT, WIDTH
from gatrack_cli.formats.outputs import VideoWriter
from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.settings import Settings
from tools import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_follows_the_demo_s_ball(code, process, clip, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("gatrack-demo").mkdir()
    movie = VideoWriter(Path("gatrack-demo/clip.mp4"), FRAME_RATE, WIDTH, HEIGHT)
    for index, frame in enumerate(clip.frames[:6]):
        movie.write(frame, index)
    movie.close()
    exec(code.replace("localhost:50051", process.address), {})
    last = capsys.readouterr().out.splitlines()[-1]
    assert float(re.match(r"5 Box\(x=([\d.]+)", last)[1]) == pytest.approx(clip.ball[5].x, abs=5)


def test_every_setting_and_metric_is_documented():
    page = (ROOT / "docs" / "server.md").read_text()
    flags = [f"--{name.replace('_', '-')}" for name in Settings.model_fields]
    metrics = [family.name for family in Metrics(CollectorRegistry(), True).registry.collect()]
    rows = re.findall(r"^\| `(\S+?)(?:_total)?` \|", page, re.MULTILINE)
    assert sorted(rows) == sorted(flags + metrics)
