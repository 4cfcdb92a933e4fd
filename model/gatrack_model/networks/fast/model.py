"""`fast` behind the seam, on the runtime that suits the device."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor

from gatrack_model.backends.onnx_runtime import CpuGraph
from gatrack_model.formats.designs import FastDesign
from gatrack_model.formats.model_file import ModelFile
from gatrack_model.networks import building as networks
from gatrack_model.networks.fast import steps
from gatrack_model.networks.fast.network import CROP_SIZE, SERVED_CROP_SIZE, FastNetwork
from gatrack_model.networks.model import Outputs, State
from gatrack_model.tracking.marks import Prompt
from gatrack_model.tracking.motion import Rules

RULES = Rules(
    SERVED_CROP_SIZE,
    context=SERVED_CROP_SIZE / CROP_SIZE,
    min_window_side=24,
    lose_below=0.1,
    regain_nearby_above=0.55,
    regain_afar_above=0.65,
    second_look_above=0.05,
    size_rate=0.6,
    lost_widening=2.7,
    sweeps_per_return=5,
    sweep_pitch=0.85,
    searches_per_frame=2,
)

Function = Callable[..., tuple[Tensor, ...]]


class FastModel:
    rules = RULES
    reports_loss = True
    masks = False
    point_starts = False

    def __init__(self, start: Function, step: Function, device: torch.device, lanes: int) -> None:
        self.lanes = lanes
        self.device = device
        self._start = start
        self._step = step

    def start(self, crops: Tensor, prompts: list[Prompt]) -> Outputs:
        boxes = [prompt.box for prompt in prompts if prompt.box]
        rows = [(*box.center, box.width, box.height, 1) for box in boxes]
        detections = torch.tensor(rows, dtype=torch.float32, device=self.device)
        template, experience = self._start(crops, detections[:, :4].contiguous())
        return Outputs(detections, {"template": template, "experience": experience})

    def step(self, crops: Tensor, priors: Tensor, state: State) -> Outputs:
        detections, experience = self._step(crops, priors, state["template"], state["experience"])
        return Outputs(detections, {"experience": experience})


def load_network(file: ModelFile) -> FastNetwork:
    return cast(FastNetwork, networks.load_network(file))


def in_pytorch(network: FastNetwork, device: torch.device, half_precision: bool) -> FastModel:
    network.to(device)
    # Autocast's cache of weights would hold memory that belongs to a captured graph.
    precision = torch.autocast(device.type, torch.float16, half_precision, cache_enabled=False)
    start, step = (partial(precision(function), network) for function in (steps.start, steps.step))
    return FastModel(start, step, device, lanes=1)


def load_model(
    file: ModelFile, device: torch.device, threads: int = 1, half_precision: bool | None = None
) -> FastModel:
    """Half precision is for CUDA, and only when asked for."""
    network = load_network(file)
    # On a CPU the runtime has the cores, and a second pool of threads would contend for them.
    torch.set_num_threads(1)
    if device.type != "cpu":
        return in_pytorch(network, device, bool(half_precision))
    if file.design != FastDesign():  # The ablations have no exported graphs.
        return FastModel(
            partial(steps.start, network), partial(steps.step, network), device, threads
        )
    start, step = (CpuGraph(name, network) for name in ("start", "step"))
    return FastModel(start, step, device, lanes=threads)
