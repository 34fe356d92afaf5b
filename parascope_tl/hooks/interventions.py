"""Edits to activations, as data. `Intervention` says where; each subclass's `edit` says what."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import ParascopeError
from .positions import At

Vectors = Float[Tensor, "hit ..."]


@dataclass(frozen=True, eq=False)
class Intervention(ABC):
    """An edit at one hook point. Subclass it and write `edit` to add a kind.

    `at` counts each row's real tokens, and negative positions count back from the end of the prompt.
    None means every token, generated ones too. Lists per row may differ in length, and may be empty.

    `value` has the shape of one token's activation. Put a row axis before that for a value per row. Where
    `at` is a list, put a position axis there, or a row and a position axis.
    """

    site: str
    at: At | None = None
    value: Tensor | None = None

    def __post_init__(self) -> None:
        if self.value is not None:
            object.__setattr__(self, "value", torch.as_tensor(self.value))
            if not self.value.isfinite().all():
                raise ParascopeError(f"{self}: the value holds NaN or infinity. Check where it was computed.")

    @abstractmethod
    def edit(self, current: Vectors, value: Vectors) -> Vectors:
        """The new activations. `value` has the shape, device and type of `current`; zeros if none is given."""

    def __str__(self) -> str:
        return f"{type(self).__name__} at {self.site}"


@dataclass(frozen=True, eq=False)
class _NeedsValue(Intervention):
    def __post_init__(self) -> None:
        if self.value is None:
            raise ParascopeError(f"{self} needs a tensor. Pass value=.")
        super().__post_init__()


@dataclass(frozen=True, eq=False)
class Patch(_NeedsValue):
    """Overwrite the activation with the value."""

    def edit(self, current: Vectors, value: Vectors) -> Vectors:
        return value


@dataclass(frozen=True, eq=False)
class Add(_NeedsValue):
    """Steer: h + scale * value."""

    _: KW_ONLY
    scale: float = 1.0

    def edit(self, current: Vectors, value: Vectors) -> Vectors:
        return current + self.scale * value


@dataclass(frozen=True, eq=False)
class Inject(_NeedsValue):
    """h + scale * |h| * unit(value). Gradients reach the value, unless `detach` cuts off the added term."""

    _: KW_ONLY
    scale: float = 1.0
    detach: bool = False

    def edit(self, current: Vectors, value: Vectors) -> Vectors:
        added = self.scale * current.float().norm(dim=-1, keepdim=True) * _unit(value, self)
        return current + (added.detach() if self.detach else added).to(current.dtype)


@dataclass(frozen=True, eq=False)
class Ablate(Intervention):
    """Zero the activation or, given a value, remove its component along that direction."""

    def edit(self, current: Vectors, value: Vectors) -> Vectors:
        if self.value is None:
            return torch.zeros_like(current)
        direction = _unit(value, self)
        return current - (current * direction).sum(dim=-1, keepdim=True) * direction


def _unit(value: Vectors, owner: Intervention) -> Vectors:
    norm = value.float().norm(dim=-1, keepdim=True)
    if not norm.all():
        raise ParascopeError(f"{owner}: a zero vector has no direction. Pass a nonzero value.")
    return value / norm
