"""The published trackers against arrays recorded from their authors' code."""

import csv
import io
from dataclasses import astuple
from functools import partial

import cv2
import numpy as np
import pytest
import torch

from checkpoints import REFERENCE, needs_reference, state_dict
from gatrack import Box, Point
from gatrack.geometry import FrameSize
from gatrack_model.catalog import open_model_file
from gatrack_model.formats.designs import PRESETS
from gatrack_model.formats.thresholds import SIAMGAT_PRESETS
from gatrack_model.networks.building import load_network
from gatrack_model.networks.published import cgacd, siamgat
from harness import gatrack_command
from tracking import CGACD, SIAMGAT, scripted

pytestmark = needs_reference
FRAME = FrameSize(240, 180)


def recorded(family):
    return np.load(REFERENCE / f"{family}_parity.npz")


def close(found, expected, tolerance=0.002):
    np.testing.assert_allclose(np.asarray(found), expected, rtol=0, atol=tolerance)


def batch(array, rows=1):
    return torch.from_numpy(array).expand(rows, *array.shape)


@pytest.mark.parametrize("family", ["siamgat", "cgacd"])
def test_the_tensors_are_those_of_the_published_files(family):
    with (REFERENCE / f"{family}_checkpoint_keys.tsv").open() as file:
        listed = {row["key"]: row["shape"] for row in csv.DictReader(file, delimiter="\t")}
    shapes = {
        name: "x".join(map(str, t.shape)) or "scalar" for name, t in state_dict(family).items()
    }
    assert shapes == listed


@pytest.mark.parametrize(
    ("variant", "preset"), [("round", "lasot"), ("trunc", "otb"), ("nobias", "got10k")]
)
def test_siamgats_network(variant, preset, tmp_path):
    absent = ("attention.query.bias", "attention.support.bias") if variant == "nobias" else ()
    torch.save({k: v for k, v in state_dict("siamgat").items() if k not in absent}, tmp_path / "m")
    network = load_network(open_model_file(str(tmp_path / "m"), preset))
    arrays = recorded("siamgat")
    boxes = torch.tensor(arrays["boxes"], dtype=torch.float32)
    template = network.template_features(batch(arrays["template"], 2), boxes)
    search = network.search_features(batch(arrays["search"])).expand(2, -1, -1, -1)
    fused = network.attention(search, network.attention.remember(template))
    maps = network.car_head(fused)
    close(network.mask(boxes), arrays[f"{variant}_mask"], 0)
    close(search[0, ::16], arrays["search_feat"])
    close(maps.classes, arrays[f"{variant}_cls"])
    close(maps.centerness, arrays[f"{variant}_cen"])
    close(maps.distances, arrays[f"{variant}_loc"], 0.02)
    if variant == "round":
        close(template[:, ::16], arrays["round_template_feat"])
        close(fused[:, ::16], arrays["round_fused"])


def test_siamgats_decoding_and_tracks_with_every_tuning(checkpoint):
    network = load_network(open_model_file(str(checkpoint["siamgat"]), "got10k"))
    arrays, tunings = recorded("siamgat"), [SIAMGAT_PRESETS[preset] for preset in PRESETS]
    close(list(map(astuple, tunings)), arrays["track_params"], 0)

    def decoded(maps, tuning, step):
        return network.decode(maps(step), torch.from_numpy(step.priors), tuning)

    for index, channels in enumerate(arrays["post_maps"]):
        maps = siamgat.Maps(*batch(channels).float().split([2, 4, 1], 1))
        answer = partial(decoded, lambda _, maps=maps: maps, tunings[index % 4])
        # The centre that is tracked lies half a pixel before that of the mark.
        driven = scripted(SIAMGAT, [Box.from_center(Point(120.5, 90.5), 30, 20)], answer, FRAME)
        close(driven.track().results["0"].box, arrays["post_boxes"][index], 0.01)

    def searched(step):
        return network.maps(batch(step.crops[0]), template)

    first, frames = arrays["track_init"].tolist(), arrays["track_frames"]
    for tuning, boxes in zip(tunings, arrays["track_boxes"], strict=True):
        driven = scripted(SIAMGAT, [first], partial(decoded, searched, tuning), FRAME, frames[0])
        [([crop], [prompt])] = driven.requests
        marked = torch.tensor([Box.from_center(Point(63, 63), *prompt.box[2:]).xyxy])
        template = network.template(batch(crop[:127, :127]), marked)
        close([driven.track(frame).results["0"].box for frame in frames[1:]], boxes, 0.05)


def test_cgacds_network(checkpoint):
    network, arrays = load_network(open_model_file(str(checkpoint["cgacd"]))), recorded("cgacd")
    last_pixel = torch.tensor([0, 0, 1, 1])
    marked, squares = (
        torch.tensor(arrays[name]).float().view(-1, 4) - last_pixel
        for name in ("template_roi", "search_rois")
    )
    template = network.template(batch(arrays["template"]), marked)
    features = network.features(batch(arrays["search"]))
    logits, distances = network.coarse(features, template)
    close(network.features(batch(arrays["template"]))[0, ::16], arrays["template_feat"])
    close(features[0, ::16], arrays["search_feat"])
    close(logits, arrays["cls"])
    close(distances[0], arrays["loc"])
    close(template["pooled"][0, ::16], arrays["template_pooled"])

    features, pooled = (part.expand(2, -1, -1, -1) for part in (features, template["pooled"]))
    search = cgacd.pool(features, squares, cgacd.SEARCH_BINS)
    attended = network.attention(search, pooled)
    close(search[:, ::16], arrays["search_pooled"])
    close(torch.stack(attended, 1)[:, :, ::16], arrays["attended"])
    close(network.cornerdet.heatmaps(attended), arrays["heatmaps"])
    close(network.corners(features, pooled, squares), arrays["corners"])


@pytest.mark.parametrize("model", [SIAMGAT, CGACD], ids=["siamgat", "cgacd"])
def test_the_crops_are_exact(model):
    frames = (arrays := recorded(model.family))["track_frames"]
    driven = scripted(model, [arrays["track_init"].tolist()], None, FRAME, frames[0])
    close(driven.requests[0].crops[0][:127, :127], arrays["track_template"], 0)
    close(next(driven.job(frames[1])).crops[0], arrays["track_search"], 0)


@pytest.mark.parametrize(
    ("family", "preset"), [("siamgat", "got10k"), ("siamgat", "lasot"), ("cgacd", None)]
)
def test_the_command_gives_the_recorded_boxes(checkpoint, tmp_path, family, preset):
    arrays = recorded(family)
    for index, frame in enumerate(arrays["track_frames"]):
        cv2.imwrite(str(tmp_path / f"{index}.png"), frame)
    flags = [f"--model={checkpoint[family]}", f"--box={','.join(map(str, arrays['track_init']))}"]
    done = gatrack_command("track", tmp_path, *flags, *[f"--preset={preset}"] * bool(preset))
    rows = [row[3:8] for row in csv.reader(io.StringIO(done.stdout))]
    first, *later = np.array(rows[1:], float)
    close(first[:4], arrays["track_init"], 0)
    boxes, scores = np.hsplit(np.array(later), [4])
    close(boxes, arrays["track_boxes"][PRESETS.index(preset) if preset else ...], 0.05)
    if family == "cgacd":
        close(scores[:, 0], arrays["track_scores"])
