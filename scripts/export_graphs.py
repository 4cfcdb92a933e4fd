"""Writes the ONNX graphs that run `fast` on a CPU, from gatrack_model/networks/fast/steps.py."""

import json
import logging
import warnings
from collections.abc import Callable
from dataclasses import asdict

import onnx
import torch
from onnxscript import optimizer
from torch import Tensor, nn

from gatrack_model.backends.onnx_runtime import GRAPHS
from gatrack_model.formats.designs import CROP_SIZES
from gatrack_model.formats.thresholds import FastThresholds
from gatrack_model.networks.building import weights_of
from gatrack_model.networks.fast import steps
from gatrack_model.networks.fast.network import FastNetwork
from gatrack_model.tracking.values import Prior


class _Part(nn.Module):
    """A function of the network, as a module that takes one crop."""

    def __init__(self, network: FastNetwork, call: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.network = network
        # As tensors they stay names in the graph, which each model file fills in.
        self.thresholds = nn.Module()
        for name, value in asdict(FastThresholds()).items():
            self.thresholds.register_buffer(name, torch.tensor(float(value)))
        self._call = call

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = self._call(self.network, self.thresholds, *(each[None] for each in tensors))
        return tuple(each[0] for each in outputs)


@torch.no_grad()
def main() -> None:
    network, side = FastNetwork(), CROP_SIZES["fast"]
    crops = torch.zeros(1, side, side, 3, dtype=torch.uint8)
    boxes, priors = torch.full((1, 4), 50.0), torch.ones(1, len(Prior._fields))
    state = steps.start(network, FastThresholds(), crops, boxes)
    needs = {"weights": {name: weight.shape for name, weight in weights_of(network).items()}}
    for name, examples in ("start", (crops, boxes)), ("step", (crops, priors, *state)):
        model = _graph(_Part(network, getattr(steps, name)), *examples)
        (GRAPHS / f"{name}.onnx").write_bytes(model.SerializeToString())
        needs[name] = [each.name for each in model.graph.initializer if each.external_data]
    (GRAPHS / "constants.json").write_text(json.dumps(needs) + "\n")


def _graph(part: _Part, *examples: Tensor) -> onnx.ModelProto:
    """The part's graph, which names its weights and thresholds but does not hold them."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            part.eval(),
            tuple(example[0].contiguous().clone() for example in examples),
            opset_version=23,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # As inputs, the weights are safe from being folded into copies under other names.
    for weight in [w for w in graph.initializer if w.name in part.state_dict()]:
        graph.input.append(
            onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        )
        graph.initializer.remove(weight)
    model = optimizer.optimize(model)
    graph = model.graph
    for node in graph.node:
        # The runtime keeps its blocked layout through this operator, but not through a mean.
        if node.op_type == "ReduceMean" and "gate" in str(node.metadata_props):
            node.op_type = "GlobalAveragePool"
            del node.input[1:], node.attribute[:]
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
    return model


if __name__ == "__main__":
    main()
