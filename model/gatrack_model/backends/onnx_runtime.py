"""`fast` on a CPU, in ONNX Runtime. It is faster there than PyTorch, and a hundredth the size."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnxruntime

from gatrack._settings import TrackingSettings
from gatrack_model.backends.backend import Backend, Parked, blank_start, parked
from gatrack_model.formats.model_file import Arrays, ModelFile
from gatrack_model.tracking.values import Array, Found, Model, Nodes, Start, Step

GRAPHS = Path(__file__).parent / "graphs"
_BATCH_PER_LANE = 4


class OnnxBackend(Backend):
    """It takes a batch's crops one by one, as a larger input only spills out of a core's cache.

    A slot holds the nodes of the marked crop, its `template`, and what later steps have learned,
    its `experience`. The arrays never change, so no step, commit or read copies them.
    """

    device = "cpu"

    def __init__(self, model: Model, file: ModelFile, settings: TrackingSettings) -> None:
        # The operators are too small to share between cores, so each core runs a batch of its own.
        self.lanes, self.max_batch = settings.threads, settings.max_batch or _BATCH_PER_LANE
        needs = json.loads((GRAPHS / "constants.json").read_bytes())
        weights = file.fitted({name: tuple(shape) for name, shape in needs["weights"].items()})
        constants = {f"network.{name}": weight for name, weight in weights.items()}
        constants |= {f"thresholds.{n}": np.array(v) for n, v in asdict(model.thresholds).items()}
        self._start, self._step = (_Graph(n, constants, needs[n]) for n in ("start", "step"))
        [example] = self.start(blank_start(model, 1)).nodes
        super().__init__(model, example, settings)
        self._cache: dict[int, Nodes] = {self.scratch: example}
        self._staged: dict[int, Array] = {}

    def start(self, batch: Start) -> Found:
        marked = (prompt.box for prompt in batch.prompts if prompt.box)
        boxes = np.array([(*box.center, box.width, box.height, 1) for box in marked], np.float32)
        nodes = (self._start(crop, box[:4]) for crop, box in zip(batch.crops, boxes, strict=True))
        return Found(boxes, [], [{"template": t, "experience": e} for t, e in nodes])

    def step(self, batch: Step) -> Found:
        boxes = np.empty((len(batch.slots), 5), np.float32)
        for row, slot in enumerate(batch.slots):
            nodes = self._cache[slot]
            boxes[row], self._staged[slot] = self._step(
                batch.crops[row], batch.priors[row], nodes["template"], nodes["experience"]
            )
            if not np.isfinite(self._staged[slot]).all():
                boxes[row] = np.nan
        return Found(boxes, [], [])

    def commit(self, slots: list[int]) -> None:
        for slot in slots:
            self._cache[slot] = self._cache[slot] | {"experience": self._staged.pop(slot)}

    def read(self, slots: dict[str, int]) -> Parked:
        return parked({name: self._cache[slot] for name, slot in slots.items()})

    def write(self, slots: dict[str, int], nodes: Parked) -> None:
        for name, parts in nodes.result().items():
            given = {n: np.asarray(part, np.float32) for n, part in parts.items()}
            self._cache[slots[name]] = self._cache.get(slots[name], {}) | given

    def close(self) -> None:
        self._cache.clear()
        self._staged.clear()


class _Graph:
    """It names its weights and thresholds but holds none, so one serves every model file."""

    def __init__(self, name: str, constants: Arrays, used: list[str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._constants = [
            onnxruntime.OrtValue.ortvalue_from_numpy(np.asarray(constants[label], np.float32))
            for label in used
        ]
        options.add_external_initializers(used, self._constants)
        graph = (GRAPHS / f"{name}.onnx").read_bytes()
        # Each of these gives operators that take longer than those that they replace.
        fusions = ["SkipLayerNormFusion", "MatMulAddFusion"]
        self._session = onnxruntime.InferenceSession(
            graph, options, ["CPUExecutionProvider"], disabled_optimizers=fusions
        )
        self._inputs = [value.name for value in self._session.get_inputs()]

    def __call__(self, *arrays: Array) -> list[Array]:
        outputs: list[Array] = self._session.run(None, dict(zip(self._inputs, arrays, strict=True)))
        return outputs
