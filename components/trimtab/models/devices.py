"""Chooses the device and the precision that `auto` gives on it, and copies arrays to it."""

import os
import warnings
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trimtab.errors import SettingsError
from trimtab.models.settings import ComputeSettings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_DEVICE_FILES = Path("/dev")


def choose_device(compute: ComputeSettings) -> torch.device:
    """Returns the device that `compute.device` selects on this machine.

    Raises:
        SettingsError: If there is a GPU that PyTorch cannot use, or `cuda` is asked without one.
    """
    if compute.device == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not is_hidden and any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        raise SettingsError(
            f"This machine has an NVIDIA GPU, but PyTorch cannot use it. {_why_unusable()} "
            "To run without the GPU, set compute.device: cpu or CUDA_VISIBLE_DEVICES=-1."
        )
    if compute.device == "cuda":
        raise SettingsError("compute.device is cuda, but PyTorch finds no GPU. Use auto or cpu.")
    return torch.device("cpu")


def _why_unusable() -> str:
    if not (cuda := torch.version.cuda):
        return f"PyTorch {torch.__version__} is a CPU build. Install one for your NVIDIA driver."
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
        cause = "It finds no device"
    except RuntimeError as error:  # Its text has the driver's version, if that is too old.
        cause = str(error).partition(". ")[0]
    return (
        f"{cause}. This PyTorch is built for CUDA {cuda}: install an NVIDIA driver that supports "
        "it, as `nvidia-smi` shows, or a build of PyTorch for the driver that you have."
    )


def choose_precision(compute: ComputeSettings) -> Literal["fp32", "bf16"]:
    """Returns `compute.precision`. `auto` is bf16 on a GPU that has it, and otherwise fp32."""
    if compute.precision != "auto":
        return compute.precision
    on_gpu = choose_device(compute).type == "cuda"
    return "bf16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def free_memory(device: torch.device) -> int | None:
    """Returns the bytes that this process can still allocate on a GPU, or None for a CPU."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copies an array to the device, without waiting for the work that a GPU has queued."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
