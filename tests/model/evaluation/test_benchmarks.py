"""The benchmarks' layouts, protocols and result files, beside the got10k toolkit."""

import json
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from clips import encode
from gatrack import Box
from gatrack.errors import DatasetError, FileError
from gatrack_cli.main import main
from gatrack_model.datasets import find_sequences
from gatrack_model.evaluation.report import Study
from gatrack_model.evaluation.runs import RunFolder
from harness import GATRACK, eventually

WIDTH, HEIGHT = 96, 64
JPEG = encode(np.full((HEIGHT, WIDTH, 3), 90, np.uint8))
CONFIG = r"struct('name','{}','path','D:\x\','startFrame',{},'endFrame',{},'nz',6,'ext','jpg'),..."


@pytest.fixture(scope="module")
def toolkit():
    with pytest.MonkeyPatch.context() as patch:
        # The package imports six, for this one name, without depending on it.
        patch.setitem(sys.modules, "six", SimpleNamespace(string_types=(str,)))
        from got10k import experiments
    return experiments


def write(path, rows, separator=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(separator.join(map(str, np.atleast_1d(row))) + "\n" for row in rows))


def write_images(folder, last, digits, first=1):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(first, last + 1):
        (folder / f"{number:0{digits}}.jpg").write_bytes(JPEG)


def walk(count):
    """Boxes that wander over the frame's edges."""
    rng = np.random.default_rng(count)
    return np.vstack(
        [(20, 10, 40, 30), rng.integers((-9, -9, 30, 25), (45, 30, 70, 50), (count, 4))]
    )[:count].astype(float)


class Wanders:
    """Is lost in about one frame of four."""

    def __init__(self):
        self.rng, self.starts = np.random.default_rng(0), 0

    def init(self, frame, box):
        self.starts += 1

    def update(self, frame):
        box = Box(*self.rng.uniform((-9, -9, 30, 25), (45, 30, 70, 50)).tolist())
        return box if self.rng.random() > 0.25 else None


class Plays:
    def __init__(self, *boxes):
        self.boxes = iter(boxes)

    def init(self, frame, box):
        pass

    def update(self, frame):
        return next(self.boxes)


def run(folder, output, tracker=None, protocol=None):
    sequences = find_sequences(folder)
    study = Study(sequences, protocol=protocol)
    return study.run(tracker or Wanders(), RunFolder(output, sequences, {}))


def toolkit_report(experiment, output):
    shutil.copytree(output / "results", f"{experiment.result_dir}/ours")
    experiment.plot_curves = lambda *_: None
    return experiment.report(["ours"])["ours"]


def assert_same_one_pass(ours, theirs, names):
    for key in "success_curve", "precision_curve":
        assert ours[key] == pytest.approx(theirs["overall"][key], abs=1e-12)
    assert sorted(theirs["seq_wise"]) == sorted(names)
    rows = [theirs["overall"], *(theirs["seq_wise"][name] for name in names)]
    for mine, row in zip([ours, *ours["sequences"]], rows, strict=True):
        assert 0.1 < mine["success_auc"] == pytest.approx(row["success_score"], abs=1e-12)
        assert mine["precision"] == pytest.approx(row["precision_score"], abs=1e-12)
        assert row["speed_fps"] > 0


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def uav123(tmp_path):
    root = tmp_path / "UAV123"
    for video, count in ("bird1", 800), ("uav2", 133):
        write_images(root / "data_seq/UAV123" / video, count, 6)
    # got10k counts a download's entries, and knows every sequence's frames by heart.
    (root / "ReadMe.txt").touch()
    spans = ("bird1_1", 1, 253), ("bird1_2", 775, 800), ("bird1", 1, 790), ("uav2", 1, 133)
    write(root / "configSeqs.m", [CONFIG.format(*span) for span in spans])
    for name, first, last in spans:
        rows = walk(last + 1 - first)
        rows[5:15] = np.nan
        write(root / "anno" / ("UAV20L" if name == "bird1" else "UAV123") / f"{name}.txt", rows)
    write(root / "anno/UAV123/att/bird1_1.txt", [[1, 0, 0, 1] + [0] * 8])
    write(root / "anno/UAV123/att/uav2.txt", [[1] + [0] * 10 + [1]])
    return root


@pytest.fixture
def got10k(tmp_path):
    root = tmp_path / "GOT-10k"
    for split in "val", "test":
        names = [f"GOT-10k_{split.title()}_00000{number}" for number in (1, 2)]
        write(root / split / "list.txt", names)
        for name, count in zip(names, (6, 30), strict=True):
            folder = root / split / name
            write_images(folder, count, 8)
            write(folder / "groundtruth.txt", walk(count if split == "val" else 1))
            if split == "val":
                write(folder / "cover.label", [8, 0, 0] + [3] * (count - 3))
                write(folder / "absence.label", [0, 0, 1, 1] + [0] * (count - 4))
                write(folder / "cut_by_image.label", [0] * count)
                write(folder / "meta_info.ini", ["[METAINFO]", f"resolution: {WIDTH, HEIGHT}"])
    return root


def write_lasot(folder, rows, occluded=(), out_of_view=()):
    write_images(folder / "img", len(rows), 8)
    write(folder / "groundtruth.txt", rows)
    for name, frames in ("full_occlusion", occluded), ("out_of_view", out_of_view):
        write(folder / f"{name}.txt", [[int(index in frames) for index in range(len(rows))]])


def test_otb_with_its_oddities_scores_as_in_got10k(toolkit, tmp_path, monkeypatch):
    root = tmp_path / "OTB"
    videos = {"BlurCar1": (266, 4, 247), "Board": (9, 5), "David": (770, 4), "Football1": (81, 4)}
    for name, images in (videos | {"Human4": (11, 4), "Jogging": (12, 4)}).items():
        write_images(root / name / "img", *images)
    write(root / "BlurCar1/groundtruth_rect.txt", walk(20), "\t")
    write(root / "Board/groundtruth_rect.txt", [*walk(8), (0, 0, 0, 0)])
    write(root / "David/groundtruth_rect.txt", walk(471))
    write(root / "Football1/groundtruth_rect.txt", walk(74), " ")
    write(root / "Human4/groundtruth_rect.1.txt", [""])
    write(root / "Human4/groundtruth_rect.2.txt", walk(11))
    for number in 1, 2:
        write(root / f"Jogging/groundtruth_rect.{number}.txt", walk(12) + number)
    write(root / "anno/att/jogging-2.txt", [[0, 0, 0, 1] + [0] * 7])
    ours = run(root, tmp_path / "out")
    monkeypatch.setattr("got10k.datasets.OTB._download", lambda *_: None)
    experiment = toolkit.ExperimentOTB(str(root))
    names = [*videos, "Human4", "Jogging.1", "Jogging.2"]
    assert_same_one_pass(ours, toolkit_report(experiment, tmp_path / "out"), names)
    for sequence, name in zip(find_sequences(root), names, strict=True):
        assert list(map(str, sequence.images())) == experiment.dataset[name][0]
    [occlusion] = ours["attributes"]
    assert (ours["protocol"], occlusion["name"]) == ("otb", "OCC")
    assert occlusion["success_auc"] == ours["sequences"][-1]["success_auc"]


def test_uav123_scores_as_in_got10k(toolkit, uav123, tmp_path):
    ours = run(uav123, tmp_path / "out")
    experiment = toolkit.ExperimentUAV123(str(uav123))
    experiment.dataset.seq_metas["UAV123"]["bird1_2"]["end_frame"] = 800
    names = ["bird1_1", "bird1_2", "uav2"]
    assert_same_one_pass(ours, toolkit_report(experiment, tmp_path / "out"), names)
    for sequence in find_sequences(uav123):
        assert list(map(str, sequence.images())) == experiment.dataset[sequence.name][0]
    first, _, last = (row["success_auc"] for row in ours["sequences"])
    areas = {row["name"]: row["success_auc"] for row in ours["attributes"]}
    assert areas == {"FM": first, "SOB": last, "SV": (first + last) / 2}
    [long] = find_sequences(uav123 / "anno/UAV20L")
    assert (long.name, len(long.images())) == ("bird1", 790)


def test_a_uav123_part_needs_its_span_and_its_images(uav123):
    for folder in "anno", "data_seq":
        (uav123 / folder / "UAV123").rename(uav123 / folder / "UAV123_10fps")
    (uav123 / "data_seq/UAV123_10fps/bird1/000780.jpg").unlink()
    with pytest.raises(DatasetError, match=r"bird1_2 is images 775 to 800 .* 25 of those 26"):
        Study(find_sequences(uav123))
    (uav123 / "configSeqs.m").unlink()
    with pytest.raises(DatasetError, match=r"bird1_1 is 253 frames .*configSeqs\.m"):
        find_sequences(uav123)


def test_got10k_scores_as_in_its_toolkit(toolkit, got10k, tmp_path):
    truths = np.vstack([walk(6)[1:], walk(30)[1:]])
    near = [Box(*row) for row in truths + np.random.default_rng(0).normal(0, 5, truths.shape)]
    ours = run(got10k / "val", tmp_path / "out", Plays(*near[:9], None, *near[10:]))
    theirs = toolkit_report(toolkit.ExperimentGOT10k(str(got10k)), tmp_path / "out")
    curve = theirs["overall"]["succ_curve"]
    assert ours["success_curve"] == pytest.approx(curve, abs=1e-12)
    assert ours["sr_50"] > ours["sr_75"] == pytest.approx(curve[75], abs=1e-12) != 0
    rows = [theirs["overall"], *theirs["seq_wise"].values()]
    for mine, row in zip([ours, *ours["sequences"]], rows, strict=True):
        assert (mine["ao"], mine["sr_50"]) == pytest.approx((row["ao"], row["sr"]), abs=1e-12)
    shown = [box is not None for box in find_sequences(got10k / "val")[0].boxes]
    assert shown == [True, False, False, False, True, True]


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("list.txt", "GOT-10k_Val_000001\n../test", r"list\.txt names '\.\./test'"),
        ("GOT-10k_Val_000001/cover.label", "8\n8", "2 numbers; expected 6, one per frame"),
        ("GOT-10k_Val_000001/absence.label", "0\nyes", "holds 'yes'"),
        ("GOT-10k_Val_000001/meta_info.ini", "", "resolution"),
        ("GOT-10k_Val_000001/groundtruth.txt", "1,2,3,4\n1,2,inf,4", "line 2"),
    ],
)
def test_a_damaged_download_is_refused(got10k, file, text, words):
    (got10k / "val" / file).write_text(text)
    with pytest.raises(DatasetError, match=words):
        find_sequences(got10k / "val")


def test_lasot_matches_a_hand_calculation(tmp_path):
    box, at_edge = Box(10, 10, 100, 40), Box(0, 10, 100, 40)
    rows = [box, box, (1, 1, -1, -1), box, box, at_edge, box]
    write_lasot(tmp_path / "set/cat-1", rows, occluded=[2], out_of_view=[3])
    # This one's success curve is all zeros, so the toolkit leaves it out of that mean.
    write_lasot(tmp_path / "set/cat-2", [at_edge])
    tracker = Plays(Box(10, 22, 100, 40), box, box, None, Box(60, 60, 9, 9), Box(35, 10, 100, 40))
    report = run(tmp_path / "set", tmp_path / "out", tracker)
    cat = report["sequences"][0]
    # IoUs of 1, 0.54, 1 (the last box stands) and 0.6; the other three frames are misses.
    assert (
        report["success_auc"] == cat["success_auc"] == pytest.approx((20 + 11 + 20 + 12) / 21 / 7)
    )
    # Errors of 0, 12, 0, -1 (at the edge) and 25 px, or 0, 0.3, 0, -1 and 0.25 of the size.
    assert (cat["precision"], cat["normalised_precision"]) == (4 / 7, 3 / 7)
    assert report["precision"] == (4 / 7 + 1) / 2
    assert Box(*np.loadtxt(tmp_path / "out/results/cat-1.txt", delimiter=",")[4]) == box
    absent = [b is None for b in find_sequences(tmp_path / "set")[0].boxes]
    assert np.flatnonzero(absent).tolist() == [2, 3]


def test_plain_results_give_got10k_the_plain_scores(toolkit, tmp_path):
    rows = walk(40)
    rows[5:9] = np.nan
    write_images(tmp_path / "mine/img", 40, 1)
    write(tmp_path / "mine/groundtruth_rect.txt", rows)
    ours = run(tmp_path / "mine", tmp_path / "out")
    boxes = np.loadtxt(tmp_path / "out/results/mine.txt", delimiter=",")
    experiment = object.__new__(toolkit.ExperimentUAV123)
    experiment.nbins_iou, experiment.nbins_ce = 21, 51
    success, precision = experiment._calc_curves(*experiment._calc_metrics(boxes, rows))
    assert ours["protocol"] == "plain" and np.isnan(boxes).any()
    assert [*ours["success_curve"], *ours["precision_curve"]] == [*success, *precision]
    forced = run(tmp_path / "mine", tmp_path / "forced", protocol="uav123")
    assert forced["success_auc"] > ours["success_auc"]


@pytest.fixture
def evaluate(process):
    def invoke(*arguments):
        return CliRunner().invoke(main, ["eval", *map(str, arguments), "--server", process.address])

    return invoke


def test_only_the_command_picks_lasot_s_test_list(evaluate, tmp_path):
    root = tmp_path / "LaSOT"
    for name in "cat-1", "cat-2", "dog-10":
        write_lasot(root / name[:3] / name, walk(4))
    write(root / "testing_set.txt", ["cat-2", "dog-10"])
    write(root / "att/cat-2.txt", [[0] * 13 + [1]])
    write(tmp_path / "mine.txt", ["cat-1"])
    assert len(find_sequences(root)) == 3
    done = evaluate(root, "--plot", "out/plot.png", "--output", "out")
    table = [line.split() for line in done.stdout.splitlines() if line]
    assert [row[0] for row in table] == ["sequence", "cat-2", "dog-10", "mean", "attribute", "ARC"]
    assert table[0][-4:-2] == ["normalised", "precision"] and "Protocol: lasot" in done.stderr
    with Image.open("out/plot.png") as picture:
        assert picture.width > 4 * picture.height
    report = json.loads(evaluate(root, "--names=mine.txt", "--protocol=got10k", "--json").stdout)
    assert [row["name"] for row in report["sequences"]] == ["cat-1"] and report["ao"] > 0
    write(tmp_path / "mine.txt", ["cat-3"])
    assert "names 'cat-3'" in evaluate(root, "--names=mine.txt").stderr
    assert "is not .png" in evaluate(root, "--plot=plot.txt").stderr


def test_got10k_s_test_split_gives_a_submission_and_no_scores(toolkit, evaluate, got10k, tmp_path):
    assert "several splits" in evaluate(got10k).stderr
    assert "give --output" in evaluate(got10k / "test").stderr
    assert "only its first box" in evaluate(got10k / "test", "--starts=2").stderr
    report = json.loads(evaluate(got10k / "test", "--output=out", "--json").stdout)
    assert report["ao"] is report["success_auc"] is report["sequences"][0]["precision"] is None
    experiment = toolkit.ExperimentGOT10k(str(got10k), "test")
    experiment.subset = "val"  # To run, it would first pause over a warning.
    track = lambda images, *_, **__: (np.ones((len(images), 4)), np.ones(len(images)))  # noqa: E731
    experiment.run(SimpleNamespace(name="theirs", is_deterministic=True, track=track))
    experiment.subset = "test"
    experiment.report(["theirs"])

    def shapes(path):
        with zipfile.ZipFile(path) as archive:
            texts = {name: archive.read(name).decode() for name in archive.namelist()}
        return {name: (text.count("\n"), text.count(",")) for name, text in texts.items()}

    assert shapes("out/submission.zip") == shapes("results/GOT-10k/theirs.zip") != {}


def test_a_killed_run_resumes_to_the_same_report(evaluate, process, clip, tmp_path):
    clip.write_sequence(tmp_path / "set/a", 3)
    clip.write_sequence(tmp_path / "set/b")
    command = [*GATRACK, "eval", "set", "--output=out", "--server", process.address]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as killed:
        eventually((tmp_path / "out/runs/a.0.npy").exists)
        killed.kill()
    assert not (tmp_path / "out/report.json").exists()
    made = (tmp_path / "out/runs/a.0.npy").stat()
    resumed = json.loads(evaluate("set", "--output=out", "--json").stdout)
    assert (tmp_path / "out/runs/a.0.npy").stat().st_mtime_ns == made.st_mtime_ns
    assert resumed == json.loads(evaluate("set", "--json").stdout)
    assert resumed == json.loads((tmp_path / "out/report.json").read_text())
    assert "whose protocol is plain" in evaluate("set", "--output=out", "--protocol=otb").stderr
    manifest = tmp_path / "out/gatrack-eval.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"model digest": "other"}))
    assert "whose model digest is other" in evaluate("set", "--output=out").stderr


def test_starts_and_staged_absences_resume_too(tmp_path):
    write_images(tmp_path / "mine/img", 65, 1)
    write(tmp_path / "mine/groundtruth_rect.txt", [(20, 10, 20, 15)] * 65)
    sequences, trackers = find_sequences(tmp_path / "mine"), (Wanders(), Wanders())
    study = Study(sequences, starts=2, absences=1)
    first, again = (study.run(t, RunFolder(tmp_path / "out", sequences, {})) for t in trackers)
    assert first == again and [tracker.starts for tracker in trackers] == [5, 0]
    assert not (tmp_path / "out/results").exists()


def test_a_run_folder_takes_nothing_that_is_not_its_own(tmp_path):
    mine, out = tmp_path / "set/mine", tmp_path / "out"
    write_images(mine / "img", 3, 1)
    write(mine / "groundtruth_rect.txt", walk(3))
    with pytest.raises(FileError, match="holds other files"):
        run(mine, mine)
    write(out / ".gatrack-1.partial", ["{"])  # As a kill during the first write leaves it.
    run(mine, out)
    (out / "runs/mine.0.npy").write_bytes(b"")
    with pytest.raises(FileError, match=r"mine\.0\.npy is damaged"):
        run(mine, out)
    for file, data in (mine / "img/3.jpg", JPEG + b"0"), (mine / "groundtruth_rect.txt", None):
        before = file.read_bytes()
        file.write_bytes(data or before.replace(b"20", b"21"))
        with pytest.raises(FileError, match="whose dataset is"):
            run(mine, out)
        file.write_bytes(before)
    (tmp_path / "set/link").symlink_to(mine)
    with pytest.raises(DatasetError, match="both named mine"):
        run(tmp_path / "set", tmp_path / "new")
