"""The network on ONNX Runtime, which is faster on a CPU than eager PyTorch."""

import onnxruntime
import torch
from torch import Tensor

from gatrack_model.fast.network import Nodes, Template
from gatrack_model.model_file import ModelFile


class CpuNetwork:
    """Has the three methods of `FastNetwork`, and gives the same results."""

    def __init__(self, file: ModelFile, threads: int) -> None:
        self._encode, self._template, self._locate = (
            _Graph(file, name, threads) for name in ("encode", "template", "locate")
        )

    def encode(self, crops: Tensor) -> Nodes:
        return Nodes(*self._encode(crops))

    def template(self, nodes: Nodes, boxes: Tensor) -> Template:
        return Template(*self._template(*nodes, boxes))

    def locate(self, nodes: Nodes, template: Template) -> tuple[Tensor, Tensor]:
        logits, boxes = self._locate(*nodes, *template)
        return logits, boxes


class _Graph:
    def __init__(self, file: ModelFile, name: str, threads: int) -> None:
        graph = file.graphs[name]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Spinning between runs would take the cores from decoding and from the other graphs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # The runtime refuses weights that the graph does not name.
        self._weights = {
            label: onnxruntime.OrtValue.ortvalue_from_numpy(weight)
            for key, weight in file.weights.items()
            if (label := f"network.{key}").encode() in graph
        }
        options.add_external_initializers(list(self._weights), list(self._weights.values()))
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._inputs = [value.name for value in self._session.get_inputs()]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(self._inputs, tensors, strict=True)}
        return [torch.from_numpy(output) for output in self._session.run(None, feed)]
