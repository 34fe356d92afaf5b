"""Hashes of content: of tensors at the speed of memory, and of anything that a stored result depends on."""

import hashlib
import json
import re
import uuid
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import date
from pathlib import Path
from typing import Any

import einops
import numpy as np
import torch
from torch import Tensor, nn

_PACKAGE = __name__.partition(".")[0]
# A prime, so that rows, heads or neurons that change places fall into other lanes.
_LANES = 1021
_ROUND_BYTES = 8 * _LANES
# A whole number of rounds in any type, and few enough elements that a converted copy is small.
_CHUNK = 512 * _ROUND_BYTES
_KNOWN_BY_TEXT = (Path, torch.dtype, torch.device, date, range, bytes)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tensor_hash(tensor: Tensor, dtype: torch.dtype | None = None) -> str:
    """Of the shape and every bit, after rounding to `dtype` if one is given. It is the same on any device.

    The device adds the tensor's 64-bit words into lanes, and only those sums are hashed. That notices accidents
    and edits, but not a collision that someone has constructed.
    """
    hashed = hashlib.sha256(repr((dtype or tensor.dtype, tuple(tensor.shape))).encode())
    lanes = torch.zeros(_LANES, dtype=torch.int64, device=tensor.device)
    for chunk in tensor.detach().flatten().contiguous().split(_CHUNK):
        data = chunk.to(dtype or chunk.dtype).view(torch.uint8)
        data = data.clone() if data.storage_offset() % 8 else data
        whole = len(data) - len(data) % _ROUND_BYTES
        if whole:
            lanes += einops.reduce(data[:whole].view(torch.int64), "(round lane) -> lane", "sum", lane=_LANES)
    hashed.update(torch.cat([lanes.view(torch.uint8), data[whole:]]).cpu().numpy().tobytes())
    return hashed.hexdigest()[:16]


def digest(value: Any) -> str:
    """A hash of all that the value holds. If that cannot be known, as of a function, it never comes again.

    Tensors and modules count by their numbers, an object with a `cache_key` by that, and this package's other
    objects by their class and attributes.
    """
    return known_digest(value) or uuid.uuid4().hex


def known_digest(value: Any) -> str | None:
    """As `digest`, but None for a value whose content cannot be known."""
    try:
        return hashlib.sha256(json.dumps(value, sort_keys=True, default=_content).encode()).hexdigest()
    except (TypeError, ValueError):  # of an unknown type, or it holds itself
        return None


def _content(value: Any) -> Any:
    kind = type(value)
    if hasattr(kind, "cache_key"):
        return value.cache_key
    if isinstance(value, Tensor):
        return tensor_hash(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, _KNOWN_BY_TEXT):
        return str(value)
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    package = kind.__module__.partition(".")[0]
    if isinstance(value, nn.Module) and package in (_PACKAGE, "torch"):
        return [kind.__name__, value.state_dict(), {name: held for name, held in vars(value).items() if name[0] != "_"}]
    if package != _PACKAGE:
        raise TypeError(f"The content of a {kind.__name__} is not known.")
    names = [field.name for field in fields(value)] if is_dataclass(value) else vars(value)
    return [kind.__name__, {name: getattr(value, name) for name in names}]
