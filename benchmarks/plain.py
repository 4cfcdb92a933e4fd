"""The baseline: `fast` in eager PyTorch, one target at a time, with no cached template."""

import torch
from direct import pursue

from gatrack import Box, Point
from gatrack_model.networks.fast import steps
from gatrack_model.networks.fast.model import RULES
from gatrack_model.tracking.motion import FrameSize, Motion


class PlainTracker:
    def __init__(self, network) -> None:
        self._network, self._device = network, network.positions.device

    def init(self, frame, box: Box) -> None:
        self._size, self._motion = FrameSize(*frame.shape[1::-1]), Motion(box)
        window = self._motion.window(self._size, RULES)
        marked = window.to_crop(box)
        self._marked = (
            self._row(window.cut(frame)),
            self._row([*marked.center, *marked[2:]]).float(),
        )
        self._experience = None

    @torch.no_grad()
    def update(self, frame) -> Box | None:
        template, first = steps.start(self._network, *self._marked)
        before = after = first if self._experience is None else self._experience

        def look(search) -> tuple[Box, float]:
            nonlocal after
            inputs = self._row(search.window.cut(frame)), self._row(search.prior).float()
            found, after = steps.step(self._network, *inputs, template, before)
            x, y, width, height, score = found[0].tolist()
            return Box.from_center(Point(x, y), width, height), score

        self._motion = pursue(self._motion.pursuit(self._size, RULES), look)
        self._experience = before if self._motion.lost else after
        return self._motion.visible_box(self._size)

    def _row(self, values) -> torch.Tensor:
        return torch.as_tensor(values, device=self._device)[None]
