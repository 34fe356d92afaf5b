"""A plain transformers model on a bridge's own weights and settings.

The bridge always forms the attention matrix and passes through some fifty hook points a layer. Without it, the model
has fused attention and no such overhead, and relays a tensor to one of the bridge's hook points only when asked.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig

from .. import private
from .kernels import GROUPED_ATTENTION


def through(point: nn.Module, output: Any) -> Any:
    """A module's output once it, or the first of several, has passed a hook point."""
    return (point(output[0]), *output[1:]) if isinstance(output, tuple) else point(output)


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


class UnbridgedModel:
    def __init__(self, bridged: nn.Module, merge: bool = False) -> None:
        copies: dict[nn.Module, nn.Module] = {}
        self.model = detached_copy(bridged, merge, copies).eval()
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
        def before(module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
            if args:
                return (point(args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": point(kwargs["hidden_states"])}

        module, side = self.places[point]
        if side == "hook_in":
            return module.register_forward_pre_hook(before, with_kwargs=True)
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
