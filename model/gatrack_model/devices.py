"""Choosing the device that a network runs on."""

import re

import torch

from gatrack.errors import ConfigurationError


def choose_device(name: str) -> torch.device:
    """`name` is "auto", "cpu", "cuda" or "cuda:N"."""
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name):
        raise ConfigurationError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        raise ConfigurationError(
            f"device {name} was asked for, but PyTorch {torch.__version__} sees "
            f"{count} CUDA GPU{'' if count == 1 else 's'}; use --device cpu"
        )
    return torch.device("cuda", index)
