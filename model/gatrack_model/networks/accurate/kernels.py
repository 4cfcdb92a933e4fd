"""Linear layers and attention, in the forms that are fastest in bfloat16 on a CPU."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "relu": functional.relu,
    "none": lambda values: values,
}


class Dense(nn.Module):
    """A linear layer and its activation."""

    def __init__(self, layer: nn.Linear, device: torch.device, activation: str = "none") -> None:
        super().__init__()
        self._activation = activation
        weight = layer.weight.detach()
        self._packed = (
            device.type == "cpu"
            and weight.dtype == torch.bfloat16
            and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
            and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
        # Eager PyTorch rearranges the weights on every call. These are its compiler's operators.
        self.weight = nn.Buffer(
            torch.ops.mkldnn._reorder_linear_weight(weight) if self._packed else weight
        )
        self.bias = nn.Buffer(layer.bias.detach())

    def forward(self, nodes: Tensor) -> Tensor:
        if not self._packed:
            return _ACTIVATIONS[self._activation](functional.linear(nodes, self.weight, self.bias))
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            nodes, self.weight, self.bias, self._activation, [], "none"
        )
        return output


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    if queries.is_cuda or queries.dtype != torch.bfloat16:
        return functional.scaled_dot_product_attention(queries, keys, values)
    # The fused kernel makes no use of a CPU's bfloat16 instructions, and takes twice as long.
    scale: float = queries.shape[-1] ** -0.5
    return ((queries * scale) @ keys.mT).softmax(-1) @ values
