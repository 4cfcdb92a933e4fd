"""A session's stored form: safetensors, with all but the nodes as JSON inside.

After a change to that form, raise FORMAT_VERSION and keep reading the earlier ones.
"""

import json
from dataclasses import astuple
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save

from gatrack._frames import Lifetimes
from gatrack.errors import SessionIncompatibleError
from gatrack.geometry import FrameSize
from gatrack_model.formats.nodes import EARLIER_SHAPES, upgraded
from gatrack_model.tracking import scenes
from gatrack_model.tracking.motion import FIRST_SPREAD
from gatrack_model.tracking.values import Array, Model, blank_tracks
from gatrack_server.sessions.sessions import Record, Snapshot
from gatrack_server.transport.messages import dump_answer, load_answer

FORMAT_VERSION = 2
# The library's own reader for NumPy knows no bfloat16.
_TYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "I64": np.int64,
    "U8": np.uint8,
    "BOOL": np.bool_,
}
_STORED_FIELDS = (
    "box",
    "score",
    "doubt",
    "lost",
    "misses",
    "move",
    "padding",
    "velocity",
    "spread",
    "unseen",
    "age",
    "detected",
    "hits",
    "undetected",
    "unmatched",
)


class Codec:
    """Writes snapshots for one model, and reads only those that fit it."""

    def __init__(self, model: Model, shapes: dict[str, list[int]]) -> None:
        self._origin: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "model": model.name,
            "digest": model.digest,
            "shapes": shapes,
        }
        self._is_fast = model.family == "fast"
        self.origin = json.dumps(self._origin)
        """Small enough to be checked before a snapshot is fetched."""

    def check(self, origin: str | bytes) -> None:
        theirs, ours = json.loads(origin), self._origin
        if (version := theirs["format_version"]) > FORMAT_VERSION:
            raise SessionIncompatibleError(
                f"the session's snapshot has format version {version}, and this server reads "
                f"up to version {FORMAT_VERSION}; upgrade it"
            )
        shapes = (ours["shapes"], EARLIER_SHAPES) if self._is_fast else (ours["shapes"],)
        if theirs["digest"] != ours["digest"] or theirs["shapes"] not in shapes:
            raise SessionIncompatibleError(
                f"the session belongs to the model {theirs['model']} ({theirs['digest']:.12}), and "
                f"this server runs {ours['model']} ({ours['digest']:.12}); start a new session"
            )

    def encode(self, snapshot: Snapshot) -> bytes:
        record, tracks, nodes = snapshot
        fields = {
            "origin": self.origin,
            "size": record.size,
            "masks": record.masks,
            "motions": {
                name: {field: track[field].tolist() for field in _STORED_FIELDS}
                | {"companions": sorted(track["companions"]), "label": track["label"]}
                for name, track in zip(nodes, tracks, strict=True)
            },
            "lifetimes": astuple(record.lifetimes),
            "next_number": record.next_number,
            "frames_applied": record.frames_applied,
            "sequence": record.sequence,
            "answers": list(map(dump_answer, (record.last_answer, *record.unacknowledged))),
        }
        parts = {
            f"{index}.{part}": np.ascontiguousarray(values)
            for index, each in enumerate(nodes.values())
            for part, values in each.items()
        }
        seen = enumerate(tracks["scene"])
        parts |= {f"{index}.scene": scene for index, scene in seen if scene is not None}
        return save(parts | {"record": np.frombuffer(json.dumps(fields).encode(), np.uint8)})

    def decode(self, data: bytes) -> Snapshot:
        try:
            tensors = {
                name: np.frombuffer(entry["data"], _TYPES[entry["dtype"]])
                for name, entry in deserialize(data)
            }
            fields = json.loads(tensors["record"].tobytes())
            self.check(fields["origin"])
            last, *unacknowledged = map(load_answer, fields["answers"])
            record = Record(
                FrameSize(*fields["size"]),
                fields["masks"],
                last,
                fields["frames_applied"],
                fields["sequence"],
                tuple(unacknowledged),
                Lifetimes(*fields.get("lifetimes", ())),
                fields.get("next_number", 1),
            )
            shapes = json.loads(fields["origin"])["shapes"]
            # A tensor of another shape would fail every batch that it joined.
            nodes = {
                name: {part: tensors[f"{index}.{part}"].reshape(shapes[part]) for part in shapes}
                for index, name in enumerate(fields["motions"])
            }
            if shapes != self._origin["shapes"]:
                nodes = {name: upgraded(each) for name, each in nodes.items()}
            tracks = _tracks(fields["motions"])
            for index in range(len(tracks)):
                if (scene := tensors.get(f"{index}.scene")) is not None:
                    tracks["scene"][index] = scene.reshape(scenes.SIDE, scenes.SIDE, 3)
            return Snapshot(record, tracks, nodes)
        except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise SessionIncompatibleError("the session's snapshot is damaged") from error


def _tracks(motions: dict[str, dict[str, Any]]) -> Array:
    tracks = blank_tracks(len(motions))
    # Version 1 does not say which marks overlapped, so its targets all stay independent.
    everyone = frozenset(motions)
    for track, motion in zip(tracks, motions.values(), strict=True):
        added = {
            "velocity": motion["move"],
            "spread": FIRST_SPREAD,
            "age": 0,
            "unseen": motion["misses"],
        }
        stored = added | motion | {"padding": motion["padding"] or 0}
        stored["companions"] = frozenset(motion.get("companions", everyone))
        for field in stored.keys() & {*_STORED_FIELDS, "companions", "label"}:
            track[field] = stored[field]
    return tracks
