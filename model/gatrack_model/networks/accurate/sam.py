"""The layers of `transformers`' SAM 2.1, as batched functions over a memory of fixed size.

Only this file and hiera.py know the library. Its own video inference keeps every frame and takes
one object at a time, and its memory attention has no validity mask.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Sam2VideoConfig, Sam2VideoModel
from transformers.models.sam2_video.modeling_sam2_video import get_1d_sine_pe
from transformers.utils import logging

from gatrack.errors import ModelFileError
from gatrack_model.networks.accurate.hiera import Encoder
from gatrack_model.networks.accurate.kernels import Dense, attend

STRIDE = 16
MASK_STRIDE = 4
# SAM's labels for the points of a prompt.
NEGATIVE, POSITIVE, TOP_LEFT, BOTTOM_RIGHT, NO_POINT = 0, 1, 2, 3, -1
_MEAN_RGB, _DEVIATION_RGB = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Features(NamedTuple):
    """A batch of crops as maps at strides 4, 8 and 16, channels first."""

    fine: Tensor
    middle: Tensor
    nodes: Tensor


class Masks(NamedTuple):
    """The decoder's readings of each crop."""

    logits: Tensor  # (batch, readings, rows, columns), at MASK_STRIDE
    quality: Tensor  # (batch, readings), the predicted IoU
    pointers: Tensor  # (batch, readings, width)
    presence: Tensor  # (batch,), the logit of the object being in the crop


class Memory(NamedTuple):
    keys: Tensor  # (batch, frames, layers, nodes, width), projected and rotated
    values: Tensor  # (batch, frames, nodes, memory width)
    frames_valid: Tensor  # (batch, frames) bool
    pointers: Tensor  # (batch, pointers, width)
    pointer_ages: Tensor  # (batch, pointers), in frames
    pointers_valid: Tensor  # (batch, pointers) bool


def load_library_model(folder: Path, crop_size: int) -> Any:
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        config: Any = Sam2VideoConfig.from_pretrained(folder)
        grid = crop_size // STRIDE
        config.image_size = config.prompt_encoder_config.image_size = crop_size
        config.memory_attention_rope_feat_sizes = [grid, grid]
        config.vision_config.backbone_feature_sizes = [[n * grid] * 2 for n in (4, 2, 1)]
        loaded: Any = Sam2VideoModel.from_pretrained(
            folder, config=config, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:
        raise ModelFileError(f"{folder} is damaged, or is not a SAM 2.1 model: {error}") from error
    model, report = loaded
    # The library would fill these with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise ModelFileError(
            f"{folder} lacks {len(missing)} of SAM's tensors, such as {missing[0]}"
        )
    return model.requires_grad_(False).eval()


class Sam(nn.Module):
    def __init__(
        self, model: Any, frame_ages: tuple[int, ...], device: torch.device, dtype: torch.dtype
    ) -> None:
        """`frame_ages` has each memory frame's age: 0 for a marked frame, 1 for the latest."""
        super().__init__()
        self.model = model
        self.dtype = dtype
        attention, grid = model.memory_attention, model.image_size // STRIDE

        def sine(encoding: Any) -> Tensor:
            return _as_nodes(encoding(torch.Size((1, 1, grid, grid)), "cpu", torch.float32))

        # Constants are worked out in full precision, and only then rounded.
        cos, sin = attention.rotary_emb(model.no_memory_embedding, attention.position_ids)
        self.turns = nn.Buffer(torch.complex(cos[..., ::2], sin[..., ::2]))
        self.search_position = nn.Buffer(0.1 * sine(model.vision_encoder.neck.position_encoding))
        self.memory_position = nn.Buffer(sine(model.memory_encoder.position_encoding).to(dtype))
        self.decoder_position = nn.Buffer(model.get_image_wide_positional_embeddings())
        self.mean = nn.Buffer(255 * torch.tensor(_MEAN_RGB))
        self.deviation = nn.Buffer(255 * torch.tensor(_DEVIATION_RGB))
        # Projection and rotation are linear, so a frame's age can be added to its cached keys.
        ages = model.memory_temporal_positional_encoding[[age - 1 for age in frame_ages]]
        weights = torch.stack([layer.cross_attn_image.k_proj.weight for layer in attention.layers])
        self.age_keys = nn.Buffer(self._rotate(ages @ weights.mT).to(dtype))
        # The decoder is cheap, and its masks and scores gain most from precision.
        self.encoder = Encoder(model, device, dtype)
        del model.vision_encoder
        for part in attention, model.memory_encoder:
            part.to(dtype)
        for layer in attention.layers:
            layer.linear1 = Dense(layer.linear1, device, "relu")
            layer.linear2 = Dense(layer.linear2, device)
        self.to(device)

    def encode(self, crops: Tensor) -> Features:
        """`crops` are (batch, size, size, 3) uint8 BGR."""
        pixels = ((crops.flip(-1) - self.mean) / self.deviation).permute(0, 3, 1, 2)
        return Features(*self.encoder(pixels))

    def prompt(self, features: Features, points: Tensor, labels: Tensor, several: bool) -> Masks:
        """Masks for (batch, points, 2) crop pixels, with no memory: three if `several`, or one."""
        nodes = features.nodes + self.model.no_memory_embedding.view(1, -1, 1, 1)
        # SAM counts from the centre of the first pixel.
        return self._decode(features._replace(nodes=nodes), (points - 0.5, labels), None, several)

    def pointer_of(self, features: Features, masks: Tensor) -> Tensor:
        """The object pointers of (batch, size, size) masks of 0 and 1."""
        found = self._decode(features, None, self.model.mask_downsample(masks[:, None]), True)
        return pick(found.pointers, found.quality.argmax(1))

    def search(self, features: Features, memory: Memory) -> Masks:
        """Three masks for each crop, after its nodes have attended to the memory's."""
        model, batch = self.model, len(features.nodes)
        # A pointer is as wide as several memory nodes, and is split into that many.
        pointers = memory.pointers.view(batch, -1, model.mem_dim)
        split = model.hidden_dim // model.mem_dim
        oldest = model.config.max_object_pointers_in_encoder - 1
        ages = get_1d_sine_pe(memory.pointer_ages / oldest, model.hidden_dim)  # type: ignore[no-untyped-call]
        ages = model.temporal_positional_encoding_projection_layer(ages)
        dated_pointers = (pointers + ages.repeat_interleave(split, 1)).to(self.dtype)
        values = torch.cat([memory.values.flatten(1, 2), pointers.to(self.dtype)], 1)
        valid = torch.cat(
            [
                memory.frames_valid.repeat_interleave(memory.values.shape[2], 1),
                memory.pointers_valid.repeat_interleave(split, 1),
            ],
            1,
        )
        bias = torch.where(valid, 0, -torch.inf).to(self.dtype)[:, None]

        nodes = (_as_nodes(features.nodes) + self.search_position).to(self.dtype)
        for index, layer in enumerate(model.memory_attention.layers):
            own, normed = layer.self_attn, layer.layer_norm1(nodes)[:, None]
            queries, keys = self._rotate(own.q_proj(normed)), self._rotate(own.k_proj(normed))
            nodes = nodes + own.o_proj(attend(queries, keys, own.v_proj(normed))[:, 0])

            cross = layer.cross_attn_image
            queries = self._rotate(cross.q_proj(layer.layer_norm2(nodes)))
            frame_keys = (memory.keys[:, :, index] + self.age_keys[:, index]).flatten(1, 2)
            keys = torch.cat([frame_keys, cross.k_proj(dated_pointers)], 1)
            edges = ((queries * cross.scaling) @ keys.mT).add_(bias).softmax(-1)
            # With one head, gathering the narrow values first is the same and a quarter the work.
            nodes = nodes + cross.o_proj(cross.v_proj(edges @ values))

            nodes = nodes + layer.linear2(layer.linear1(layer.layer_norm3(nodes)))
        nodes = model.memory_attention.layer_norm(nodes).mT.reshape(features.nodes.shape)
        return self._decode(features._replace(nodes=nodes), None, None, True)

    def remember(self, features: Features, masks: Tensor) -> tuple[Tensor, Tensor]:
        """One memory frame's keys and values, from (batch, size, size) masks from 0 to 1."""
        config = self.model.config
        masks = masks * config.sigmoid_scale_for_mem_enc + config.sigmoid_bias_for_mem_enc
        encoded, _ = self.model.memory_encoder(features.nodes, masks[:, None].to(self.dtype))
        values = _as_nodes(encoded)
        placed = values + self.memory_position
        keys = [x.cross_attn_image.k_proj(placed) for x in self.model.memory_attention.layers]
        return self._rotate(torch.stack(keys, 1)), values

    def _decode(
        self,
        features: Features,
        clicks: tuple[Tensor, Tensor] | None,
        mask: Tensor | None,
        several: bool,
    ) -> Masks:
        fine, middle, nodes = (part.float() for part in features)
        batch = len(nodes)
        points, labels = clicks or (
            nodes.new_zeros(batch, 1, 2),
            nodes.new_full((batch, 1), NO_POINT, dtype=torch.long),
        )
        sparse, dense = self.model.prompt_encoder(points[:, None], labels[:, None], None, mask)
        position = self.decoder_position.expand(batch, -1, -1, -1)
        logits, quality, tokens, presence = self.model.mask_decoder(
            nodes, position, sparse, dense, several, [fine, middle]
        )
        pointers = self.model.object_pointer_proj(tokens)
        return Masks(logits[:, 0], quality[:, 0], pointers[:, 0], presence[:, 0, 0])

    def _rotate(self, vectors: Tensor) -> Tensor:
        pairs = torch.view_as_complex(vectors.float().unflatten(-1, (-1, 2)))  # type: ignore[no-untyped-call]
        return torch.view_as_real(pairs * self.turns).flatten(-2).to(vectors.dtype)


def pick(rows: Tensor, choices: Tensor) -> Tensor:
    """`rows[i, choices[i]]` for each i."""
    return rows[torch.arange(len(rows), device=rows.device), choices]


def _as_nodes(maps: Tensor) -> Tensor:
    return maps.flatten(2).mT.contiguous()
