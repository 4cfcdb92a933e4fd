"""Which extras a command line needs. `./run` asks before installing, so this imports no package."""

import json
import os
import re
import shutil
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

_ALWAYS = {
    "demo": "opencv",
    "eval": "opencv",
    "ui": "ui",
    "serve": "server",
    "bench": "bench",
    "train": "train",
    "convert": "published",
}
_TRACKING = {"demo", "track", "ui", "eval", "serve", "bench"}
# For one stream of `fast`, a GPU is not worth gigabytes that nobody asked for.
_WORTH_A_GPU = {"serve", "bench", "eval"}
_INCLUDES = {
    "server": {"opencv"},
    "bench": {"opencv", "server"},
    "cuda": {"opencv", "server"},
    "published": {"opencv", "server", "cuda"},
    "accurate": {"opencv", "server", "cuda", "published"},
    "train": {"opencv", "server", "cuda", "published"},
}


def extras_for(arguments: Sequence[str]) -> set[str]:
    """For the arguments of `gatrack`. None of the extras includes another."""
    command = arguments[0] if arguments else ""
    words = [part for word in arguments for part in word.split("=", 1 if word[:2] == "--" else 0)]
    given = dict(pairwise(words))
    needs = {_ALWAYS.get(command), "bench" if "--plot" in given else None}
    operands = [word for before, word in pairwise(words) if not before.startswith("--")]
    if command == "track" and any(map(str.isdigit, operands)):
        needs.add("opencv")  # A camera's number.
    if command in _TRACKING and "--server" not in given:
        model = given.get("--model") or os.environ.get("GATRACK_MODEL") or "fast"
        device = given.get("--device") or os.environ.get("GATRACK_DEVICE") or "auto"
        finds_a_gpu = device == "auto" and command in _WORTH_A_GPU and shutil.which("nvidia-smi")
        on_gpu = device.startswith("cuda") or finds_a_gpu
        needs |= {"opencv", _extra_of(model), "cuda" if on_gpu else None}
    extras = {extra for extra in needs if extra}
    return extras.difference(*(_INCLUDES.get(extra, ()) for extra in extras))


def _extra_of(model: str) -> str | None:
    """None for `fast` and its kin, and for a mistyped path, which the command will report."""
    if model == "fast":
        return None
    try:
        if model == "accurate" or Path(model).is_dir():
            return "accurate"
        with Path(model).open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(size, 1 << 24)))
        config = json.loads(header["__metadata__"]["gatrack"])["config"]
        return None if config.get("family", "fast") == "fast" else "published"
    except OSError:
        hub_name = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*(@[\w.-]+)?", model)
        is_path = model.endswith((".safetensors", ".pt", ".pth", ".tar"))
        return "accurate" if hub_name and not (is_path or Path(hub_name[1]).exists()) else None
    except (AttributeError, KeyError, TypeError, ValueError):
        return "published"  # An author's checkpoint.
