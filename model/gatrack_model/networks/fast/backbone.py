"""MobileNetV3-Large up to stride 16, with batch normalisation folded into the convolutions."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

STRIDE = 16
FEATURE_CHANNELS = 4 * 40 + 80 + 112
DETAIL_CHANNELS = 24 + 40

# Per block: expanded channels, output channels, kernel, stride, squeeze-and-excite channels.
_STAGES = (
    ((16, 16, 3, 1, 0),),
    ((64, 24, 3, 2, 0), (72, 24, 3, 1, 0)),
    ((72, 40, 5, 2, 24), (120, 40, 5, 1, 32), (120, 40, 5, 1, 32)),
    ((240, 80, 3, 2, 0), (200, 80, 3, 1, 0), (184, 80, 3, 1, 0), (184, 80, 3, 1, 0)),
    ((480, 112, 3, 1, 120), (672, 112, 3, 1, 168)),
)
_FIRST_STRIDE_16_STAGE = 3


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(channels, squeezed, 1)
        self.excite = nn.Conv2d(squeezed, channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        summary = functional.relu(self.squeeze(features.mean((2, 3), keepdim=True)))
        return features * functional.hardsigmoid(self.excite(summary))


class InvertedResidual(nn.Module):
    def __init__(
        self, inputs: int, shape: tuple[int, ...], activation: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        expanded, outputs, kernel, stride, squeezed = shape
        self.activation = activation
        self.expand = nn.Conv2d(inputs, expanded, 1) if expanded != inputs else None
        self.depthwise = nn.Conv2d(expanded, expanded, kernel, stride, kernel // 2, groups=expanded)
        self.gate = SqueezeExcite(expanded, squeezed) if squeezed else nn.Identity()
        self.project = nn.Conv2d(expanded, outputs, 1)
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, features: Tensor) -> Tensor:
        hidden = features if self.expand is None else self.activation(self.expand(features))
        output: Tensor = self.project(self.gate(self.activation(self.depthwise(hidden))))
        return features + output if self.has_shortcut else output


class Backbone(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, 2, 1)
        self.stages = nn.ModuleList()
        channels = 16
        for index, shapes in enumerate(_STAGES):
            activation = functional.hardswish if index >= _FIRST_STRIDE_16_STAGE else torch.relu_
            stage = nn.Sequential()
            for shape in shapes:
                stage.append(InvertedResidual(channels, shape, activation))
                channels = shape[1]
            self.stages.append(stage)
        self.mean_bgr = nn.Buffer(255 * torch.tensor([0.406, 0.456, 0.485]).view(3, 1, 1))

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From uint8 BGR crops, the maps of stride 16, 8 and 4. All have their channels last."""
        centred = crops.permute(0, 3, 1, 2).to(self.mean_bgr.dtype) - self.mean_bgr
        features = functional.hardswish(self.stem(centred), inplace=True)
        outputs = []
        for stage in self.stages:
            features = stage(features)
            outputs.append(features)
        finest, fine, middle, deep = (output.permute(0, 2, 3, 1) for output in outputs[1:])
        # Each node takes the four stride-8 cells under it, which keeps their finer position.
        _, rows, columns, _ = deep.shape
        under = fine.reshape(-1, rows, 2, columns, 2 * fine.shape[-1]).transpose(2, 3).flatten(3)
        return torch.cat([under, middle, deep], -1), fine, finest
