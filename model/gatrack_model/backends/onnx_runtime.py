"""The functions of `steps` on ONNX Runtime, which is faster on a CPU than eager PyTorch."""

from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from gatrack_model.networks.fast.network import FastNetwork

GRAPHS = Path(__file__).parent / "graphs"


class CpuGraph:
    """A graph names its weights but does not hold them, so one serves every model file."""

    def __init__(self, name: str, network: FastNetwork) -> None:
        graph = (GRAPHS / f"{name}.onnx").read_bytes()
        options = onnxruntime.SessionOptions()
        # The operators are too small to share between cores, so each core runs its own batch.
        options.intra_op_num_threads = 1
        # The runtime refuses weights that the graph does not name.
        self._weights = {
            label: onnxruntime.OrtValue.ortvalue_from_numpy(weight.numpy())
            for key, weight in network.state_dict().items()
            if (label := f"network.{key}").encode() in graph
        }
        options.add_external_initializers(list(self._weights), list(self._weights.values()))
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._inputs = [value.name for value in self._session.get_inputs()]

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        feed = {name: tensor.numpy() for name, tensor in zip(self._inputs, tensors, strict=True)}
        return tuple(map(torch.from_numpy, self._session.run(None, feed)))
