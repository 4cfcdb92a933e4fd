"""The baseline: `fast` in eager PyTorch, one target at a time, with no cached template."""

from functools import partial

import torch

from gatrack import Box, SetTarget
from gatrack._frames import RawImage
from gatrack._settings import TrackingSettings
from gatrack_model.backends.pytorch import TorchBackend
from gatrack_model.catalog import find_model
from gatrack_model.in_process import InProcess
from gatrack_model.networks.building import load_network
from gatrack_model.networks.fast.model import FastModel


class Uncached(FastModel):
    """It keeps the marked crop, and works its template out again for every step."""

    def start(self, crops, prompts):
        outputs = super().start(crops, prompts)
        marked = {"crop": crops, "box": outputs.detections[:, :4]}
        return outputs._replace(changes=marked | {"experience": outputs.changes["experience"]})

    def step(self, crops, priors, state):
        template, _ = self._start(state["crop"], state["box"])
        return super().step(crops, priors, state | {"template": template})


def plain_core(device: torch.device) -> InProcess:
    (model, file), settings = find_model("fast"), TrackingSettings(max_batch=1)
    network = load_network(file).to(memory_format=torch.channels_last)
    load = partial(Uncached, network, file.thresholds, device, False)
    return InProcess(settings, TorchBackend(model, load, device, settings))


class OneTarget:
    """The methods that evaluation calls, on a backend that no client would open."""

    def __init__(self, core: InProcess) -> None:
        self._core, self._session = core, None

    def init(self, frame, box: Box) -> None:
        self.close()
        self.advance(frame, [SetTarget("0", box)])

    def update(self, frame) -> Box | None:
        return self.advance(frame, [])["0"][0]

    def advance(self, frame, edits) -> dict:
        if self._session:
            update = self._core.advance(self._session, RawImage(frame, "BGR"), edits)
        else:
            self._session, update = self._core.start(RawImage(frame, "BGR"), edits)
        return {name: (target.box, target.score) for name, target in update.results.items()}

    def close(self) -> None:
        if self._session:
            self._core.end(self._session)
        self._session = None
