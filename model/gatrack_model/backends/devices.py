"""Choosing the device that a network runs on."""

import ctypes
import re
import sys
from typing import TYPE_CHECKING

from gatrack.errors import ConfigurationError

if TYPE_CHECKING:
    import torch


def check_device(name: str) -> None:
    """Refuses what can be refused without torch, which is slow to load."""
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name):
        raise ConfigurationError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    if name.startswith("cuda") and sys.platform == "linux":
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise _missing(name, "there is no NVIDIA driver, and so no CUDA GPU") from None


def choose_device(name: str) -> "torch.device":
    """`name` is "auto", "cpu", "cuda" or "cuda:N"."""
    check_device(name)
    import torch

    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        gpus = f"{count} CUDA GPU{'' if count == 1 else 's'}"
        raise _missing(name, f"PyTorch {torch.__version__} sees {gpus}")
    return torch.device("cuda", index)


def _missing(name: str, reason: str) -> ConfigurationError:
    return ConfigurationError(f"device {name} was asked for, but {reason}; use --device cpu")
