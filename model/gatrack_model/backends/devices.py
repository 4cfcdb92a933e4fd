"""Choosing the device that a network runs on, without PyTorch where the answer is the CPU."""

import ctypes
import re
import sys
import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gatrack._extras import require
from gatrack.errors import ConfigurationError

if TYPE_CHECKING:
    import torch


def has_nvidia_gpu() -> bool:
    """Whether the driver is there, and offers this process a GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    # Both give 0 on success.
    return (
        not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) and count.value > 0
    )


def check_device(name: str) -> None:
    """Refuses what can be refused without PyTorch, which is slow to load."""
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name):
        raise ConfigurationError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    if name.startswith("cuda"):
        if not has_nvidia_gpu():
            raise _missing(name, "no NVIDIA driver offers a CUDA GPU")
        require("torch", "a GPU", "cuda")


def is_cpu(name: str) -> bool:
    check_device(name)
    if name == "cpu" or not (has_nvidia_gpu() and find_spec("torch")):
        return True
    return choose_device(name).type == "cpu"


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
    if reason := _too_old(index):
        if name != "auto":
            raise _missing(name, reason)
        warnings.warn(f"using the CPU, since {reason}", RuntimeWarning, stacklevel=1)
        return torch.device("cpu")
    return torch.device("cuda", index)


def _too_old(index: int) -> str | None:
    """PyTorch calls such a card available, and then fails on its first kernel."""
    import torch

    built = re.findall(r"(?:sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    least = min(((int(major), int(minor)) for major, minor in built), default=(0, 0))
    if (own := torch.cuda.get_device_capability(index)) >= least:
        return None
    return (
        f"the {torch.cuda.get_device_name(index)} has compute capability {own[0]}.{own[1]}, and "
        f"PyTorch {torch.__version__} needs {least[0]}.{least[1]} or later"
    )


def use_exact_convolutions(device: "torch.device") -> None:
    """TF32, cuDNN's default, rounds coarsely enough for the batch size to show in boxes."""
    import torch

    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False


def _missing(name: str, reason: str) -> ConfigurationError:
    return ConfigurationError(f"device {name} was asked for, but {reason}; use --device cpu")
