"""Noticing what a user has done to a model: hooks, modules of their own, new weights and changed settings."""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn
from transformer_lens.hook_points import HookPoint

from .. import private

# TransformerLens wraps a user's hook in a function of `hook_points`, so only the rest of it counts.
_LIBRARIES = (
    *("torch.", "transformers.", "transformers_modules.", "transformer_lens.model_bridge.", "accelerate.", "peft."),
    *("transformer_lens.components.", "transformer_lens.Hooked", "transformer_lens.utilities.", "parascope_tl."),
    *("bitsandbytes.", "torchao.", "optimum.", "compressed_tensors.", "timm.", "fla.", "kernels."),
)
_PLAIN = (bool, int, float, str, type(None))
# These change by themselves, and no result depends on them.
_NOT_SETTINGS = {"training", "device", "output_attentions", "output_hidden_states", "use_cache", "name"}

Settings = dict[tuple[str, str], Any]


def is_library_code(function: Any) -> bool:
    function = function.func if isinstance(function, partial) else function
    code = getattr(function, "__globals__", None)  # `__module__` is copied by functools.wraps
    return str(code["__name__"] if code else getattr(function, "__module__", "")).startswith(_LIBRARIES)


def foreign_hooks(
    modules: Iterable[nn.Module], ours: Collection[int], backward: bool = False
) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """The hooks that are neither positioned ones of ours nor a library's housekeeping."""
    for module in modules:
        for table in private.hook_tables(module, backward):
            yield from ((module, table[number]) for number in users_hooks(module, table) if number not in ours)


def users_hooks(module: nn.Module, table: dict[int, Callable[..., Any]]) -> list[int]:
    """The numbers of a table's hooks that are not housekeeping. A bridge links some points by permanent hooks."""
    handles = module.fwd_hooks if isinstance(module, HookPoint) else ()
    links = {handle.hook.id for handle in handles if handle.is_permanent and is_library_code(handle.user_hook)}
    return [number for number, hook in table.items() if number not in links and not is_library_code(hook)]


class Snapshot:
    """What a model is made of at one moment."""

    def __init__(self, modules: Sequence[nn.Module], configs: Sequence[Any]) -> None:
        self._modules = [module for module in modules if type(module) is not HookPoint]
        self._parts: list[Any] = [*modules]
        for module in self._modules:
            self._parts += (type(module).forward, *private.tensors(module))
            self._parts += [value for name, value in vars(module).items() if name[0] != "_" and name != "training"]
        self._printed = repr([*map(_public, configs), *filter(None, map(_adapter_switches, self._modules))])

    def __eq__(self, other: Any) -> bool:
        same_parts = len(self._parts) == len(other._parts) and all(map(operator.is_, self._parts, other._parts))
        return same_parts and self._printed == other._printed

    def foreign_code(self) -> str | None:
        """The name of a module whose forward pass is the user's."""
        for module in self._modules:
            if not is_library_code(vars(module).get("forward") or type(module).forward):
                return type(module).__name__
        return None


def settings_of(roots: Sequence[nn.Module], configs: Sequence[Any]) -> Settings:
    """Each module's class, numbers and switches, such as a norm's epsilon, under its place and the setting's name."""
    found: Settings = {}
    for number, root in enumerate(roots):
        for place, module in root.named_modules(prefix=str(number)):
            if type(module) is not HookPoint:
                found |= {(place, name): value for name, value in _public(module).items() if isinstance(value, _PLAIN)}
                found |= {(place, "class of a module"): type(module), (place, "adapter"): _adapter_switches(module)}
    for number, config in enumerate(configs):
        values = _public(config).items()
        found |= {(f"config {number}", name): repr(v) for name, v in values if isinstance(v, (*_PLAIN, dict, list))}
    return found


def _adapter_switches(module: Any) -> str | None:
    """PEFT changes these in place."""
    if "merged_adapters" not in vars(module):
        return None
    return repr([module.disable_adapters, module.active_adapters, module.merged_adapters, vars(module).get("scaling")])


def _public(owner: Any) -> dict[str, Any]:
    """Nested configs are left out, because they are owners themselves and slow to print."""
    return {
        name: value
        for name, value in vars(owner).items()
        if name[0] != "_" and name not in _NOT_SETTINGS and not hasattr(value, "to_dict")
    }
