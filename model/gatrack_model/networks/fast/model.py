"""`fast` for the PyTorch backend."""

from functools import partial

import torch
from torch import Tensor

from gatrack_model.formats.thresholds import FastThresholds
from gatrack_model.networks.fast import steps
from gatrack_model.networks.fast.network import FastNetwork
from gatrack_model.networks.model import Outputs, State
from gatrack_model.tracking.marks import Prompt


class FastModel:
    def __init__(
        self, network: FastNetwork, limits: FastThresholds, device: torch.device, half: bool
    ) -> None:
        network.to(device)
        # Autocast's cache of weights would hold memory that belongs to a captured graph.
        precision = torch.autocast(device.type, torch.float16, half, cache_enabled=False)
        self._start, self._step = (
            partial(precision(function), network, limits) for function in (steps.start, steps.step)
        )

    def start(self, crops: Tensor, prompts: list[Prompt]) -> Outputs:
        boxes = [prompt.box for prompt in prompts if prompt.box]
        rows = [(*box.center, box.width, box.height, 1) for box in boxes]
        detections = torch.tensor(rows, dtype=torch.float32, device=crops.device)
        template, experience = self._start(crops, detections[:, :4].contiguous())
        return Outputs(detections, {"template": template, "experience": experience})

    def step(self, crops: Tensor, priors: Tensor, state: State) -> Outputs:
        detections, experience = self._step(crops, priors, state["template"], state["experience"])
        return Outputs(detections, {"experience": experience})
