"""Edits as data. `Intervention` says where; each subclass's `edit` says what."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..errors import ParascopeError
from .positions import At

Vectors = Float[Tensor, "token ..."]
Heads = int | Sequence[int] | Sequence[Sequence[int]] | None


@dataclass(frozen=True, eq=False)
class Intervention(ABC):
    """An edit at a hook point. Subclass it and write `edit` to add a kind.

    A subclass is run as a plain hook is, with all rows in one batch. If its `edit` is deterministic and gives each
    token's result from that token and its value alone, set `tokenwise = True` in the class, and it takes the fast
    route too.

    Args:
        site: A hook point's name, a pattern such as "blocks.*.hook_mlp_out", or a name within every block.
        at: The positions. They count each row's real tokens, and negative ones count back from the end of the
            prompt. By default every token, generated ones too.
        value: A tensor with the shape of one token's activation. Put a row axis before that for a value per row.
            Where `at` is a list of several positions, put a position axis there, or a row and a position axis.
        heads: At a site with a head axis, the heads to change: one, a list, or a list for each row. The value
            still has every head.
    """

    site: str
    at: At | None = None
    value: Tensor | None = None
    _: KW_ONLY
    heads: Heads = None
    tokenwise: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "edit" in vars(cls) and "tokenwise" not in vars(cls):  # a parent's promise is about its own edit
            cls.tokenwise = False

    def __post_init__(self) -> None:
        if self.value is not None:
            object.__setattr__(self, "value", torch.as_tensor(self.value))
            if not self.value.isfinite().all():
                raise ParascopeError(f"{self}: the value holds NaN or infinity. Check where it was computed.")

    @abstractmethod
    def edit(self, current: Vectors, value: Vectors) -> Vectors:
        """The new activations of the chosen tokens.

        Args:
            current: Their activations now, a token a row.
            value: Each one's value, with the same shape, device and type. Zeros if none was given.
        """

    def __str__(self) -> str:
        return f"{type(self).__name__} at {self.site}"


@dataclass(frozen=True, eq=False)
class _NeedsValue(Intervention):
    def __post_init__(self) -> None:
        if self.value is None:
            raise ParascopeError(f"{self} needs a tensor. Pass value=.")
        super().__post_init__()


@dataclass(frozen=True, eq=False)
class Scaled(_NeedsValue):
    """An edit whose strength can differ from row to row."""

    _: KW_ONLY
    scale: Any = 1.0

    @property
    def row_scales(self) -> Float[Tensor, " row"] | None:
        scales = torch.as_tensor(self.scale)
        return scales.flatten() if scales.ndim else None

    def for_tokens(self, rows: Int[Tensor, " token"], n_rows: int, like: Vectors) -> Self:
        """This edit with a scale for each of these rows' tokens."""
        if (scales := self.row_scales) is None:
            return self
        if len(scales) != n_rows:
            raise ParascopeError(f"{self}: there are {len(scales)} scales for {n_rows} rows. Give one, or one each.")
        chosen = copy.copy(self)
        object.__setattr__(chosen, "scale", scales[rows].to(like.device).reshape(-1, *[1] * (like.ndim - 1)))
        return chosen


@dataclass(frozen=True, eq=False)
class Patch(_NeedsValue):
    """Overwrite the activation with the value. The arguments are those of `Intervention`."""

    tokenwise = True

    def edit(self, current: Vectors, value: Vectors) -> Vectors:
        return value


@dataclass(frozen=True, eq=False)
class Add(Scaled):
    """Steer: h + scale * value. The other arguments are those of `Intervention`.

    Args:
        scale: A number, or one for each row.
    """

    tokenwise = True

    def edit(self, current: Vectors, value: Vectors) -> Vectors:
        return current + self.scale * value


@dataclass(frozen=True, eq=False)
class Inject(Scaled):
    """Add a direction at the activation's own size: h + scale * |h| * unit(value).

    The other arguments are those of `Intervention`.

    Args:
        scale: A number, or one for each row.
        detach: Let no gradient through the added term. Otherwise gradients reach the value.
    """

    _: KW_ONLY
    detach: bool = False
    tokenwise = True

    def edit(self, current: Vectors, value: Vectors) -> Vectors:
        added = self.scale * current.float().norm(dim=-1, keepdim=True) * _unit(value, self)
        return current + (added.detach() if self.detach else added).to(current.dtype)


@dataclass(frozen=True, eq=False)
class Ablate(Intervention):
    """Zero the activation or, given a value, remove its component along that direction.

    The arguments are those of `Intervention`.
    """

    tokenwise = True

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


@dataclass(frozen=True, eq=False)
class AttentionBias:
    """Have later tokens attend more or less to some positions, in every attention layer and head.

    Args:
        at: The positions that are attended to, as in `Intervention`. They must be known before the model writes.
        bias: What is added to the attention scores for them. Minus infinity hides them.
    """

    at: At
    bias: float

    def __post_init__(self) -> None:
        if not self.bias < math.inf:
            raise ParascopeError(f"An attention bias is a number or minus infinity, not {self.bias}.")

    def __str__(self) -> str:
        return "AttentionBias"


PlainHook = tuple[str | Callable[[str], bool], Callable[..., Any]]
Hook = Intervention | AttentionBias | PlainHook


@dataclass(frozen=True, eq=False)
class Guidance:
    """Push each sample away from what a contrast prompt would give, as classifier-free guidance does.

    With log-probabilities a after the prompt and b after its contrast, tokens are drawn from a + scale * (a - b).
    Both rows get every drawn token.

    Args:
        prompts: A contrast prompt for each prompt, or one for all.
        hooks: The edits of the contrast rows. The call's own edits act on the other rows alone. Plain hooks, and
            hooks from `scope.hooks`, act on both.
        scale: The strength. At 0 the contrast has no effect.
        cutoff: Only tokens whose a is within this of the best can be drawn.
    """

    prompts: Any
    hooks: Sequence[Hook] = ()
    scale: float = 0.7
    cutoff: float = 3.5

    def __post_init__(self) -> None:
        if not (math.isfinite(self.scale) and self.cutoff >= 0):
            raise ParascopeError(
                f"Guidance needs a finite scale and a cutoff of 0 or more, not {self.scale}, {self.cutoff}."
            )
