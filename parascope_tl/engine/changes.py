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

Settings = dict[tuple[int, str], Any]


def is_library_code(function: Any) -> bool:
    function = function.func if isinstance(function, partial) else function
    code = getattr(function, "__globals__", None)  # `__module__` is copied by functools.wraps
    return str(code["__name__"] if code else getattr(function, "__module__", "")).startswith(_LIBRARIES)


def foreign_hooks(
    modules: Iterable[nn.Module], ours: Collection[int]
) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """The hooks that are neither positioned ones of ours nor a library's housekeeping."""
    for module in modules:
        for table in private.hook_tables(module):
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
        self._owners = [*self._modules, *configs]
        self._parts: list[Any] = [*modules]
        for module in self._modules:
            self._parts += (type(module).forward, *private.tensors(module))
            self._parts += [value for name, value in vars(module).items() if name[0] != "_" and name != "training"]
        self._configs = repr([_public(config) for config in configs])

    def __eq__(self, other: Any) -> bool:
        same_parts = len(self._parts) == len(other._parts) and all(map(operator.is_, self._parts, other._parts))
        return same_parts and self._configs == other._configs

    def settings(self) -> Settings:
        """The numbers and switches, such as a norm's epsilon, each under its owner's id and its name."""
        return {
            (id(owner), name): value if isinstance(value, _PLAIN) else repr(value)
            for owner in self._owners
            for name, value in _public(owner).items()
            if isinstance(value, _PLAIN) or (not isinstance(owner, nn.Module) and isinstance(value, dict | list))
        }

    def foreign_code(self) -> str | None:
        """The name of a module whose forward pass is the user's."""
        for module in self._modules:
            if not is_library_code(vars(module).get("forward") or type(module).forward):
                return type(module).__name__
        return None


def _public(owner: Any) -> dict[str, Any]:
    """Nested configs are left out, because they are owners themselves and slow to print."""
    return {
        name: value
        for name, value in vars(owner).items()
        if name[0] != "_" and name not in _NOT_SETTINGS and not hasattr(value, "to_dict")
    }
