"""Sharing one job among the processes that torchrun or `accelerate launch` started.

Outside `together`, every function here acts as if this process were the only one.
"""

import atexit
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from torch import Tensor

Item = TypeVar("Item")

_state: ContextVar[PartialState | None] = ContextVar("processes", default=None)
# A process that has finished its shards waits for the slowest. The launcher ends the job if one dies.
_PATIENCE = timedelta(days=1)


@contextmanager
def together(device: str | None = None) -> Iterator[None]:
    """Share the work inside this block. Every process must make the same calls, and each gets the whole result."""
    state = None
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        is_first = not torch.distributed.is_initialized()
        state = PartialState(cpu=device == "cpu" or not torch.cuda.is_available(), timeout=_PATIENCE)
        if is_first:
            # The group's threads can abort a finished job if they outlive the interpreter.
            atexit.register(state.destroy_process_group)
    with _using(state):
        yield


@contextmanager
def alone() -> Iterator[None]:
    """For work that is already this process's share."""
    with _using(None):
        yield


@contextmanager
def _using(state: PartialState | None) -> Iterator[None]:
    before = _state.set(state)
    try:
        yield
    finally:
        _state.reset(before)


def rank() -> int:
    return state.process_index if (state := _state.get()) else 0


def count() -> int:
    return state.num_processes if (state := _state.get()) else 1


def share(items: Sequence[Item]) -> Sequence[Item]:
    """This process's run of the items. Neighbours stay together, because they often share work."""
    return items[len(items) * rank() // count() : len(items) * (rank() + 1) // count()]


def total(tensor: Tensor) -> Tensor:
    """The sum over the processes."""
    if not (state := _state.get()):
        return tensor
    summed = tensor.to(state.device, copy=True).contiguous()
    torch.distributed.all_reduce(summed)
    return summed.to(tensor.device)


def joined(items: list[Any]) -> list[Any]:
    """Every process's items, in order. They must be what JSON holds."""
    mine = torch.frombuffer(bytearray(json.dumps(items).encode()), dtype=torch.uint8)
    sizes = total(torch.nn.functional.one_hot(torch.tensor(rank()), count()) * len(mine)).tolist()
    parts = total(torch.cat([mine if n == rank() else mine.new_zeros(size) for n, size in enumerate(sizes)]))
    return [item for part in parts.split(sizes) for item in json.loads(part.numpy().tobytes())]


def mean(value: float) -> float:
    """One number that every process agrees on."""
    return float(total(torch.tensor(value, dtype=torch.float64))) / count() if count() > 1 else value


def wait() -> None:
    """Until every process has come this far."""
    total(torch.zeros(1))


def on_this_machine() -> int:
    """How many processes share this machine's memory."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
