"""Writing a trained network as a model file, with the graphs that the CPU runtime executes."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxscript import optimizer
from torch import Tensor, nn

from gatrack_model.fast.network import CROP_SIZE, FastNetwork, Nodes, Template
from gatrack_model.model_file import write_model_file

_NODE_PARTS = len(Nodes._fields)


class _Part(nn.Module):
    """One of the network's methods, as a module over flat tensors."""

    def __init__(self, network: FastNetwork, call: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.network = network
        self._call = call

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._call(self.network, *tensors))


def _template(network: FastNetwork, *tensors: Tensor) -> tuple[Tensor, ...]:
    return network.template(Nodes(*tensors[:_NODE_PARTS]), tensors[-1])


def _locate(network: FastNetwork, *tensors: Tensor) -> tuple[Tensor, ...]:
    return network.locate(Nodes(*tensors[:_NODE_PARTS]), Template(*tensors[_NODE_PARTS:]))


@torch.no_grad()
def export_model(weights: dict[str, Tensor], path: Path, provenance: dict[str, Any]) -> None:
    network = FastNetwork()
    network.load_state_dict(weights)
    crops = torch.zeros(3, CROP_SIZE, CROP_SIZE, 3, dtype=torch.uint8)
    boxes = torch.full((3, 4), 50.0)
    nodes = network.encode(crops)
    graphs = {
        "encode": _graph(_Part(network, FastNetwork.encode), crops),
        "template": _graph(_Part(network, _template), *nodes, boxes),
        "locate": _graph(_Part(network, _locate), *nodes, *network.template(nodes, boxes)),
    }
    arrays = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    write_model_file(path, arrays, graphs, provenance)


def _graph(part: _Part, *examples: Tensor) -> bytes:
    """The part's graph, which names its weights but does not hold them."""
    batch = torch.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            part.eval(),
            tuple(example.contiguous().clone() for example in examples),
            dynamic_shapes=(tuple({0: batch} for _ in examples),),
            opset_version=18,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # As inputs, the weights are safe from being folded into copies under other names.
    for weight in [w for w in graph.initializer if w.name.startswith("network.")]:
        graph.input.append(
            onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        )
        graph.initializer.remove(weight)
    model = optimizer.optimize(model)
    graph = model.graph
    used = {name for node in graph.node for name in node.input}
    for value in list(graph.input)[len(examples) :]:
        graph.input.remove(value)
        if value.name in used:
            kind = value.type.tensor_type
            weight = graph.initializer.add(name=value.name, data_type=kind.elem_type)
            weight.dims.extend(dimension.dim_value for dimension in kind.shape.dim)
            weight.data_location = onnx.TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="weights")
    # The exporter's notes hold stack traces with local paths.
    for item in (model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        item.ClearField("metadata_props")
    graph.ClearField("value_info")
    return bytes(model.SerializeToString())
