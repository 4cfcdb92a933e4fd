"""A session's committed state, and its stored form: safetensors, with the rest as JSON inside.

After a change to that form, raise FORMAT_VERSION and keep reading the earlier ones.
"""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch
from google.protobuf import json_format
from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load, save

from gatrack.errors import SessionIncompatibleError
from gatrack.v1 import tracker_pb2 as pb
from gatrack_model.networks.model import State
from gatrack_model.tracking.motion import FrameSize, Motion

FORMAT_VERSION = 1
MAX_UNACKNOWLEDGED = 32
_MOTIONS = TypeAdapter(dict[str, Motion])


@dataclass(frozen=True)
class Record:
    """All of a session but its targets' tensors."""

    size: FrameSize
    masks: bool
    motions: dict[str, Motion]
    last_answer: pb.FrameAnswer
    frames_applied: int = 1
    sequence: int = 0
    unacknowledged: tuple[pb.FrameAnswer, ...] = ()
    """Answers that a broken stream may not have delivered."""

    def answered(self, answer: pb.FrameAnswer, acknowledged: int = 0) -> "Record":
        if answer.sequence <= self.sequence:
            return self
        kept = tuple(a for a in (*self.unacknowledged, answer) if a.sequence > acknowledged)
        return replace(self, sequence=answer.sequence, unacknowledged=kept[-MAX_UNACKNOWLEDGED:])

    def describe(self, session_id: str, attached: bool) -> pb.SessionInfo:
        return pb.SessionInfo(
            session_id=session_id,
            width=self.size.width,
            height=self.size.height,
            frames_applied=self.frames_applied,
            last_answer=self.last_answer,
            attached=attached,
            sequence=self.sequence,
        )


class Snapshot(NamedTuple):
    record: Record
    states: dict[str, State]


class Codec:
    """Writes snapshots for one model, and reads only those that fit it."""

    def __init__(self, model: pb.ModelInfo, shapes: dict[str, list[int]]) -> None:
        self._origin: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "model": model.name,
            "digest": model.digest,
            "shapes": shapes,
        }
        self.origin = json.dumps(self._origin)
        """Small enough to be checked before a snapshot is fetched."""

    def check(self, origin: str | bytes) -> None:
        theirs, ours = json.loads(origin), self._origin
        if (version := theirs["format_version"]) > FORMAT_VERSION:
            raise SessionIncompatibleError(
                f"the session's snapshot has format version {version}, and this server reads "
                f"up to version {FORMAT_VERSION}; upgrade it"
            )
        if (theirs["digest"], theirs["shapes"]) != (ours["digest"], ours["shapes"]):
            raise SessionIncompatibleError(
                f"the session belongs to the model {theirs['model']} ({theirs['digest']:.12}), and "
                f"this server runs {ours['model']} ({ours['digest']:.12}); start a new session"
            )

    def encode(self, snapshot: Snapshot) -> bytes:
        record, states = snapshot
        fields = {
            "origin": self.origin,
            "size": record.size,
            "masks": record.masks,
            "motions": {name: asdict(motion) for name, motion in record.motions.items()},
            "frames_applied": record.frames_applied,
            "sequence": record.sequence,
            "answers": list(
                map(json_format.MessageToDict, (record.last_answer, *record.unacknowledged))
            ),
        }
        text = torch.frombuffer(bytearray(json.dumps(fields).encode()), dtype=torch.uint8)
        parts = {
            f"{index}.{part}": tensor.contiguous()
            for index, name in enumerate(record.motions)
            for part, tensor in states[name].items()
        }
        return save(parts | {"record": text})

    def decode(self, data: bytes) -> Snapshot:
        try:
            tensors = load(data)
            fields = json.loads(tensors["record"].numpy().tobytes())
            self.check(fields["origin"])
            last, *unacknowledged = (
                json_format.ParseDict(answer, pb.FrameAnswer(), ignore_unknown_fields=True)
                for answer in fields["answers"]
            )
            record = Record(
                FrameSize(*fields["size"]),
                fields["masks"],
                _MOTIONS.validate_python(fields["motions"]),
                last,
                fields["frames_applied"],
                fields["sequence"],
                tuple(unacknowledged),
            )
            shapes = self._origin["shapes"].items()
            # A tensor of another shape would be a fatal error on the device.
            states = {
                name: {part: tensors[f"{index}.{part}"].view(shape) for part, shape in shapes}
                for index, name in enumerate(record.motions)
            }
        except (
            SafetensorError,
            json_format.Error,
            KeyError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise SessionIncompatibleError("the session's snapshot is damaged") from error
        return Snapshot(record, states)
