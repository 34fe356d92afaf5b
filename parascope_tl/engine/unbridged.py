"""A plain transformers model on a bridge's own weights.

The bridge always forms the attention matrix and passes through some fifty hook points a layer. Its twin has
fused attention and no such overhead, and hands the residual stream to the bridge's hook points when asked.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..hooks.hook_points import STREAM
from .backends import Logits, Mask, Tokens, call_transformers
from .kv_cache import KVCache


def _plain_name(name: str) -> str:
    return name.replace("._original_component", "")


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    return {_plain_name(name): tensor for name, tensor in named}


def through(point: nn.Module, output: Any) -> Any:
    """A module's output once it, or the first of several, has passed a hook point."""
    return (point(output[0]), *output[1:]) if isinstance(output, tuple) else point(output)


class Twin:
    def __init__(self, bridge: Any) -> None:
        bridged = bridge.original_model
        config = copy.deepcopy(bridged.config)
        config.output_attentions = config.output_hidden_states = False
        # Fused attention cannot cap its scores.
        fused = bridged._supports_sdpa and not getattr(config, "attn_logit_softcapping", None)
        with torch.device("meta"):
            self.model = type(bridged)._from_config(config, attn_implementation="sdpa" if fused else "eager")
        self.model.eval()
        self.shares_every_weight = self._share(_tensors(bridged))
        self._relays = self._find_relays(bridge)

    def _share(self, tensors: dict[str, Tensor]) -> bool:
        for path, module in self.model.named_modules():
            for table in (module._parameters, module._buffers):
                for name in table:
                    table[name] = tensors.get(f"{path}.{name}".lstrip("."), table[name])
        own = _tensors(self.model).values()
        shared = {id(tensor) for tensor in own}
        # A bridge splits a fused QKV matrix into copies, and a user's edit to those would not show here.
        parameters = (tensor for tensor in tensors.values() if isinstance(tensor, nn.Parameter))
        return not any(tensor.is_meta for tensor in own) and all(id(tensor) in shared for tensor in parameters)

    def _find_relays(self, bridge: Any) -> dict[nn.Module, tuple[nn.Module, str]]:
        stream = {point for name, point in bridge.hook_dict.items() if name.rpartition(".")[2] in STREAM}
        own = dict(self.model.named_modules())
        return {
            point: (own[_plain_name(path)], side)
            for path, module in bridge.original_model.named_modules(remove_duplicate=False)
            for side in ("hook_in", "hook_out")
            if (point := module._modules.get(side)) in stream and _plain_name(path) in own
        }

    def forward(self, tokens: Tokens, mask: Mask, cache: KVCache | None, keep: int) -> Logits:
        return call_transformers(self.model, tokens, mask, cache, keep)

    def reaches(self, point: nn.Module) -> bool:
        return point in self._relays

    @contextmanager
    def relaying(self, points: Iterable[nn.Module]) -> Iterator[None]:
        """Pass the twin's tensors through these hook points of the bridge."""
        with ExitStack() as stack:
            for point in filter(self.reaches, points):
                stack.enter_context(self.relay(point, point))
            yield

    def relay(self, place: nn.Module, point: nn.Module) -> RemovableHandle:
        """Pass the twin's tensor through `point`, where the bridge has the hook point `place`."""

        def before(module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
            if args:
                return (point(args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": point(kwargs["hidden_states"])}

        def after(module: nn.Module, args: tuple, output: Any) -> Any:
            return through(point, output)

        module, side = self._relays[place]
        if side == "hook_in":
            return module.register_forward_pre_hook(before, with_kwargs=True)
        return module.register_forward_hook(after)
