"""Imports stay inside the fixtures, so that the CUDA tests run with the model's packages alone."""

import asyncio
import contextlib
import os
import signal
import threading

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
for name in [name for name in os.environ if name.startswith("GATRACK_")]:
    del os.environ[name]
# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run tests/faults at full size, timed")
    parser.addoption("--workers", type=int, default=1, help="for `serve` and tests/faults")
    parser.addoption("--soak-minutes", type=float, default=0, help="the length of its soak")


@pytest.fixture(scope="session")
def clip():
    from clips import Clip

    return Clip.generate(40)


@pytest.fixture(scope="session")
def model_file():
    from gatrack_model.formats.model_file import read_model_file

    return read_model_file("fast")


@pytest.fixture(scope="session")
def small_sam(tmp_path_factory):
    """The folder of a shrunken SAM 2.1 with random weights, which always sees an object."""
    import torch
    from transformers import Sam2VideoConfig, Sam2VideoModel

    widths = [16, 32, 64, 128]
    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": widths[0],
        "embed_dim_per_stage": widths,
        "blocks_per_stage": [1, 1, 2, 1],
        "global_attention_blocks": [3],
    }
    config = Sam2VideoConfig(
        vision_config={
            "model_type": "sam2_vision_model",
            "backbone_config": backbone,
            "backbone_channel_list": widths[::-1],
        },
        memory_attention_num_layers=2,
        memory_attention_feed_forward_hidden_size=64,
        memory_fuser_intermediate_dim=64,
    )
    torch.manual_seed(0)
    model = Sam2VideoModel(config).requires_grad_(False)
    # The library's own start is so close to zero that the memory would make no difference.
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, 1 if "temporal" in name else weight[0].numel() ** -0.5)
    model.mask_decoder.pred_obj_score_head.proj_out.bias.fill_(20)
    folder = tmp_path_factory.mktemp("sam")
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def real_sam():
    from gatrack_model.catalog import ACCURATE_REPOSITORY
    from gatrack_model.formats.sam_files import fetch

    return fetch(ACCURATE_REPOSITORY)


@pytest.fixture
def serve(request):
    """Starts real servers in this process, with the given settings."""
    from harness import Served

    with contextlib.ExitStack() as stack:
        usual = {"workers": request.config.getoption("--workers")}
        yield lambda **settings: stack.enter_context(Served.start(**usual | settings))


@pytest.fixture
def served(serve):
    return serve()


@pytest.fixture
def gate(serve, monkeypatch):
    """It opens before the servers stop, which wait for their batches."""
    from harness import Gate

    yield (gate := Gate(monkeypatch))
    gate.opened.set()


@pytest.fixture(scope="session")
def process():
    """One `gatrack serve` process that many tests share."""
    from harness import ServerProcess

    with ServerProcess.start("--max-message-mb", "8", "--max-targets", "16") as process:
        yield process


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """By family, a file as the authors' training saves it, with random weights."""
    import torch

    from checkpoints import state_dict

    paths = {
        family: tmp_path_factory.mktemp(family) / "model.pth" for family in ("siamgat", "cgacd")
    }
    for family, path in paths.items():
        torch.save({"epoch": 20, "state_dict": state_dict(family), "optimizer": {}}, path)
    return paths


@pytest.fixture(scope="session")
def loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(params=["sync", "async"])
def connect(request, process, loop):
    """Makes clients of either SDK, by default of the shared server. A test may add "local"."""
    import gatrack
    from blocking import Blocking

    clients = []

    def connect(address=process.address, **options):
        if request.param == "sync":
            clients.append(gatrack.Client(address, **options))
        elif request.param == "local":
            settings = {name: options[name] for name in options.keys() & {"max_side"}}
            clients.append(gatrack.LocalClient(max_targets=16, max_sessions=64, **settings))
        else:
            clients.append(Blocking(gatrack.AsyncClient(address, **options), loop))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()
