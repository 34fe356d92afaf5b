"""Which device and type to use, and how much fits on it."""

import ctypes
import platform
from typing import Any

import psutil
import torch

from . import processes
from .errors import ParascopeError

# In the words of torch's allocators for a CPU on Linux and macOS, for a CPU on Windows, and for Apple's GPUs.
_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "MPS backend out of memory")


def pick_device(device: str | torch.device | None = None) -> torch.device:
    best = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if device is None:
        if best and best.type == "cuda" and processes.count() > 1:
            return torch.device("cuda", torch.cuda.current_device())  # the launcher gave each process its own
        if best and best.type != "cuda":  # TransformerLens distrusts Apple's MPS, and takes it only if told to
            from transformer_lens.utilities import get_device

            return torch.device(get_device())
        return best or torch.device("cpu")
    available = ["cpu", "cpu:0"]
    if best:
        available += [best.type, *(f"{best.type}:{index}" for index in range(torch.accelerator.device_count()))]
    if str(device) not in available:
        raise ParascopeError(f"The device {str(device)!r} is not available. Use one of {available}.")
    return torch.device(device)


def free_bytes(device: torch.device) -> int:
    """What this process may count on."""
    if device.type != "cuda":
        return psutil.virtual_memory().available // processes.on_this_machine()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def reuse_freed_memory() -> None:
    """Have glibc keep freed blocks. It otherwise returns a pass's tensors to the system, and the next pass waits
    for new pages. This holds for the whole process, so only the commands ask for it."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, size in ((trim_threshold, 2**30), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, size)


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)


def bar_options(progress: bool) -> dict[str, Any]:
    return {"disable": not progress, "delay": 1, "leave": False, "smoothing": 0}


def length_groups(lengths: list[int], device: torch.device, most_rows: int | None = None) -> list[list[int]]:
    """Indices, longest first, in groups that are worth one padded forward pass."""
    # A CPU is saturated by small passes, so there padding costs more than another pass does.
    most_tokens, most_padding = (1024, 48) if device.type == "cpu" else (16384, 4096)
    groups: list[list[int]] = []
    width = padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        padding += width - lengths[index]
        rows = len(groups[-1]) if groups else 0
        if not groups or rows == most_rows or (rows + 1) * width > most_tokens or padding > most_padding:
            groups.append([])
            width, padding = lengths[index], 0
        groups[-1].append(index)
    return groups
