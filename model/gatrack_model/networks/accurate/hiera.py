"""SAM's image encoder for one crop size, on the library's weights.

The results are the library's, less the work that it spends on constants and on padding.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gatrack_model.networks.accurate.kernels import Dense, attend


class Block(nn.Module):
    """Attention within windows, then a feed-forward layer. A stage's first halves the map."""

    def __init__(self, block: Any, device: torch.device) -> None:
        super().__init__()
        self._window, self._heads = block.window_size, block.attn.num_attention_heads
        self._halves = bool(block.query_stride)
        self.attention_norm, self.feed_norm = block.layer_norm1, block.layer_norm2
        self.shortcut = Dense(block.proj, device) if block.dim != block.dim_out else None
        self.to_qkv = Dense(block.attn.qkv, device)
        self.from_attention = Dense(block.attn.proj, device)
        self.widen = Dense(block.mlp.proj_in, device, "gelu")
        self.narrow = Dense(block.mlp.proj_out, device)

    def forward(self, grid: Tensor) -> Tensor:
        """(batch, side, side, channels)"""
        normed = self.attention_norm(grid)
        if self.shortcut:
            grid = self._halved(self.shortcut(normed))
        side = grid.shape[1]
        mixed: Tensor = self.from_attention(self._attended(self.to_qkv(normed))[:, :side, :side])
        grid = grid + mixed
        return grid.add_(self.narrow(self.widen(self.feed_norm(grid))))

    def _attended(self, qkv: Tensor) -> Tensor:
        batch, side = qkv.shape[:2]
        across = -(-side // (self._window or side))
        if (padded_side := across * (self._window or side)) > side:
            # SAM pads with zeros before the projection, which makes them its bias.
            padded = self.to_qkv.bias.expand(batch, padded_side, padded_side, -1).contiguous()
            padded[:, :side, :side] = qkv
            qkv = padded
        queries, keys, values = qkv.chunk(3, -1)
        queries = self._halved(queries)

        def windows(part: Tensor) -> Tensor:
            window = part.shape[1] // across
            split = part.reshape(batch, across, window, across, window, self._heads, -1)
            return split.permute(0, 1, 3, 5, 2, 4, 6).flatten(4, 5).flatten(0, 2)

        window = queries.shape[1] // across
        mixed = attend(windows(queries), windows(keys), windows(values))
        mixed = mixed.reshape(batch, across, across, self._heads, window, window, -1)
        return mixed.permute(0, 1, 4, 2, 5, 3, 6).reshape(queries.shape)

    def _halved(self, grid: Tensor) -> Tensor:
        if not self._halves:
            return grid
        rows = torch.maximum(grid[:, 0::2], grid[:, 1::2])
        return torch.maximum(rows[:, :, 0::2], rows[:, :, 1::2])


class Encoder(nn.Module):
    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        """`model` is the library's whole SAM, in float32."""
        super().__init__()
        backbone, decoder = model.vision_encoder.backbone, model.mask_decoder
        coarsest, coarse, middle, fine = model.vision_encoder.neck.convs
        self.position = nn.Buffer(backbone._get_pos_embed([model.image_size // 4] * 2).to(dtype))
        # Nothing comes between the neck's two finer layers and the decoder's, so each pair is one.
        chains = (fine, decoder.conv_s0), (middle, decoder.conv_s1), (coarse,), (coarsest,)
        self.outputs = nn.ModuleList(Dense(_joined(*chain).to(dtype), device) for chain in chains)
        backbone.to(dtype)
        self.patches = backbone.patch_embed.projection.to(memory_format=torch.channels_last)
        self.blocks = nn.ModuleList(Block(block, device) for block in backbone.blocks)
        self._stage_ends = backbone.stage_ends

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """From normalised RGB, the maps of stride 4, 8 and 16. All have their channels first."""
        grid = self.patches(pixels.to(self.position.dtype)).permute(0, 2, 3, 1) + self.position
        maps: list[Tensor] = []
        for index, block in enumerate(self.blocks):
            grid = block(grid)
            if index in self._stage_ends:
                maps.append(self.outputs[len(maps)](grid).permute(0, 3, 1, 2))
        fine, middle, coarse, coarsest = maps
        return [fine, middle, coarse + functional.interpolate(coarsest, scale_factor=2)]


def _joined(first: Any, *others: Any) -> nn.Linear:
    """A chain of 1x1 convolutions as one linear layer."""
    weight, bias = first.weight.flatten(1), first.bias
    for layer in others:
        weight, bias = layer.weight.flatten(1) @ weight, layer.weight.flatten(1) @ bias + layer.bias
    joined = nn.Linear(*weight.shape[::-1])
    joined.load_state_dict({"weight": weight, "bias": bias})
    return joined
