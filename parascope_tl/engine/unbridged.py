"""A plain transformers model on a bridge's own weights and settings.

The bridge always forms the attention matrix and passes through some fifty hook points a layer. Without it, the model
has fused attention and no such overhead, and relays a tensor to one of the bridge's hook points only when asked.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig

from .. import private
from .kernels import GROUPED_ATTENTION


def through(point: nn.Module, output: Any) -> Any:
    """A module's output once it, or the first of several, has passed a hook point."""
    return (point(output[0]), *output[1:]) if isinstance(output, tuple) else point(output)


def on_input(module: nn.Module, edit: Callable[[Tensor], Tensor], prepend: bool = False) -> RemovableHandle:
    """Pass a module's first input through `edit`."""

    def before(module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if args:
            return (edit(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": edit(kwargs["hidden_states"])}

    return module.register_forward_pre_hook(before, with_kwargs=True, prepend=prepend)


def detached_copy(model: nn.Module, merge: bool = False, copies: dict[nn.Module, nn.Module] | None = None) -> Any:
    """A copy that shares the model's tensors, and can be changed or wrapped without touching it.

    With `merge`, each layer that has an adapter gets a new weight with the adapter added in.
    """
    copies, configs = {} if copies is None else copies, dict[int, Any]()
    twin = private.bare_copy(model, copies)
    for module in copies.values():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(config, configs)
        for name, layer in list(module.named_children()) if merge else ():
            module.add_module(name, _merged(layer) if hasattr(type(layer), "merge") else layer)
    if merge:
        vars(twin).pop("peft_config", None)
    return twin


def _merged(layer: Any) -> nn.Module:
    base = layer.get_base_layer()
    if not (layer.merged or layer.disable_adapters):
        base.weight, layer.merged_adapters = copy.deepcopy(base.weight), []
        layer.merge()
    return base


class _JoinedProjections(nn.Module):
    """Stands in for a fused projection. The bridge computes with copies of its parts, which a user may edit."""

    def __init__(self, parts: Sequence[nn.Module], groups: int) -> None:
        super().__init__()
        self.parts, self._groups = nn.ModuleList(parts), groups

    def forward(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        # Not einops, which at one row would take as long as the products.
        return torch.cat([part(x).unflatten(-1, (self._groups, -1)) for part in self.parts], dim=-1).flatten(-2)


def _follow_split_projections(bridged: nn.Module, copies: dict[nn.Module, nn.Module], qkv_groups: int) -> None:
    for component in private.walk([bridged]):
        original, children = private.unwrapped(component), dict(component.named_children())
        for names, groups in [(("q", "k", "v"), qkv_groups), (("gate", "in"), 1)]:
            parts: list[Any] = [private.unwrapped(children[name]) for name in names if name in children]
            if len(parts) < len(names) or any(type(part) is not nn.Linear or part in copies for part in parts):
                continue
            shape = sorted([sum(part.out_features for part in parts), parts[0].in_features])
            for name, fused in list(copies[original].named_children()) if original in copies else ():
                if sorted(getattr(fused, "weight", torch.empty(0)).shape) == shape:
                    joined = _JoinedProjections([private.bare_copy(part, copies) for part in parts], groups)
                    copies[original].add_module(name, joined)


class UnbridgedModel:
    def __init__(self, bridged: nn.Module, merge: bool = False, qkv_groups: int | None = None) -> None:
        """With `qkv_groups`, a fused projection is made of the bridge's parts, which alternate that many times."""
        copies: dict[nn.Module, nn.Module] = {}
        self.model = detached_copy(bridged, merge, copies)
        if qkv_groups:
            _follow_split_projections(bridged, copies, qkv_groups)
        self.known_weights = {weight for module in copies.values() for weight in module.parameters(recurse=False)}
        """Those that it uses, and the fused ones that neither it nor the bridge does."""
        self.model.eval()
        self._use_fused_attention()
        self.places: dict[nn.Module, tuple[nn.Module, str]] = {
            point: (copies[inner], side)
            for wrapper in private.walk([bridged])
            if (inner := private.unwrapped(wrapper)) is not wrapper and inner in copies
            for side, point in wrapper.named_children()
            if side in ("hook_in", "hook_out")
        }
        """For each hook point at the edge of a module: that module here, and which edge."""
        self._relayed: set[nn.Module] = set()

    @contextmanager
    def relaying(self, points: Iterable[nn.Module]) -> Iterator[None]:
        """Pass this model's tensors through these hook points."""
        with ExitStack() as stack:
            for point in set(points) - self._relayed:
                self._relayed.add(point)
                stack.callback(self._relayed.remove, point)
                stack.enter_context(self._relay(point))
            yield

    def _relay(self, point: nn.Module) -> RemovableHandle:
        module, side = self.places[point]
        if side == "hook_in":
            return on_input(module, point)
        return module.register_forward_hook(lambda _, args, output: through(point, output))

    def _use_fused_attention(self) -> None:
        config = self.model.config.get_text_config()
        # Fused attention cannot cap its scores.
        is_fused = private.has_fused_attention(self.model) and not getattr(config, "attn_logit_softcapping", None)
        for part in (self.model.config, config):
            part.output_attentions = part.output_hidden_states = False
        private.set_attention(config, "sdpa" if is_fused else "eager")
        if is_fused and private.has_standard_attention(self.model):
            # The attention layers alone get our function, because masks are built by the model's name for it.
            grouped = copy.deepcopy(config)
            private.set_attention(grouped, GROUPED_ATTENTION)
            for module in self.model.modules():
                if vars(module).get("config") is config and "is_causal" in vars(module):
                    module.config = grouped
