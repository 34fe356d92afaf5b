"""Names of hook points: checking them, and choosing them by pattern or layer."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from ..errors import ParascopeError

Sites = str | Sequence[str] | None
Layers = int | slice | Iterable[int] | None

SUBLAYER_OUTPUTS = ("hook_attn_out", "hook_mlp_out")
# The order in which a block reaches them.
STREAM = ("hook_resid_pre", "hook_attn_out", "hook_resid_mid", "hook_mlp_out", "hook_resid_post")
_NOT_NEURONS = (("mlp.hook_pre", "mlp.hook_in"), ("mlp.hook_post", "mlp.hook_out"))
_MIXERS = ("linear_attn", "conv", "mamba", "mixer", "ssm")


class HookPoints:
    def __init__(self, points: Mapping[str, Any], n_layers: int) -> None:
        self.n_layers = n_layers
        self.rename(points)

    def rename(self, points: Mapping[str, Any]) -> None:
        """TransformerLens calls the input and output of a mixture of experts hook_pre and hook_post, as if they were
        neurons, so those names are left out."""
        self.by_name = {
            name: point
            for name, point in points.items()
            if not any(point is points.get(name.replace(*pair)) for pair in _NOT_NEURONS if name.endswith(pair[0]))
        }
        for layer in range(self.n_layers):  # a recurrent layer's mixer takes attention's place among the sub-layers
            mixers = [point for kind in _MIXERS if (point := points.get(f"blocks.{layer}.{kind}.hook_out"))]
            if len(mixers) == 1:
                self.by_name.setdefault(f"blocks.{layer}.hook_attn_out", mixers[0])

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_name)

    def __getitem__(self, name: str) -> Any:
        if name in self.by_name:
            return self.by_name[name]
        if name.endswith("hook_resid_mid") and name.replace("_mid", "_post") in self.by_name:
            raise ParascopeError(
                f"{name} does not exist: this model runs attention and MLP in parallel, so there is no state "
                "between them. Use hook_resid_pre, hook_attn_out, hook_mlp_out or hook_resid_post."
            )
        others = [other for other in self.by_name if other.startswith(name.rpartition(".")[0] + ".")]
        if others and name.endswith(tuple(dict(_NOT_NEURONS))):
            raise ParascopeError(
                f"{name} does not exist: this layer is a mixture of experts, with no one set of neurons. It has "
                f"{', '.join(others)}."
            )
        nearest = difflib.get_close_matches(name, self.by_name, n=4, cutoff=0)
        raise ParascopeError(
            f"Unknown hook point {name!r}. The nearest are {', '.join(nearest)}; the model has layers 0 to "
            f"{self.n_layers - 1}, and list(scope.hook_points) has every name."
        )

    def select(self, sites: Sites = None, layers: Layers = None) -> list[str]:
        """Full names for names, patterns and names within a block. The default is the residual stream."""
        if sites is None:
            embedding = ["blocks.0.hook_resid_pre"] if layers is None else []
            return embedding + self.select("hook_resid_post", layers)
        wanted = [sites] if isinstance(sites, str) else list(sites)
        chosen = self.layers(layers)
        in_block = [site for site in wanted if self._is_in_block(site)]
        names = []
        for site in wanted:
            if site not in in_block:
                names += self._matching(site)
            elif site == in_block[0]:
                names += self._in_blocks(in_block, chosen)
        if layers is not None:
            names = [name for name in names if layer_of(name) in (*chosen, None)]
        if wanted and not names:
            raise ParascopeError(f"None of {wanted} is in the layers {chosen}. Widen `layers` or drop it.")
        for name in names:
            self[name]
        return list(dict.fromkeys(names))

    def layers(self, layers: Layers) -> list[int]:
        every = range(self.n_layers)
        if layers is None or isinstance(layers, slice):
            asked = list(every[layers or slice(None)])
        else:
            asked = list(layers) if isinstance(layers, Iterable) else [layers]
        if not asked or not all(-self.n_layers <= layer < self.n_layers for layer in asked):
            raise ParascopeError(f"layers={layers!r} is empty or out of range. Use 0 to {self.n_layers - 1}.")
        return [every[layer] for layer in asked]

    def _in_blocks(self, kinds: Sequence[str], layers: Sequence[int]) -> list[str]:
        """A layer that lacks a site which other chosen layers have is passed over, as a hybrid's recurrent ones are."""
        found = {kind for kind in kinds for layer in layers if f"blocks.{layer}.{kind}" in self.by_name}
        found |= set(SUBLAYER_OUTPUTS) if found & set(SUBLAYER_OUTPUTS) else set()  # some blocks have no MLP
        names = ((kind, f"blocks.{layer}.{kind}") for layer in layers for kind in kinds)
        return [name for kind, name in names if name in self.by_name or kind not in found]

    def _is_in_block(self, site: str) -> bool:
        in_a_block = site in (*STREAM, *dict(_NOT_NEURONS)) or any(
            f"blocks.{n}.{site}" in self.by_name for n in range(self.n_layers)
        )
        return site not in self.by_name and in_a_block

    def _matching(self, pattern: str) -> list[str]:
        if not re.search(r"[*?\[]", pattern):
            return [pattern]
        matches = [name for name in self.by_name if fnmatchcase(name, pattern)]
        return sorted(matches, key=_forward_order) or [pattern]


def layer_of(site: str) -> int | None:
    match = re.match(r"blocks\.(\d+)\.", site)
    return int(match[1]) if match else None


def require_layer(site: str) -> int:
    """For work that goes layer by layer. The embedding counts with layer 0."""
    layer = 0 if re.match(r"(hook_)?(pos_)?embed\b", site) else layer_of(site)
    if layer is None:
        raise ParascopeError(
            f"{site} is in no layer, so it has no depth. Use sites in blocks; name one of your own blocks.N.something."
        )
    return layer


def _forward_order(site: str) -> tuple[int, int]:
    layer, kind = layer_of(site), site.rpartition(".")[2]
    return -1 if layer is None else layer, STREAM.index(kind) if kind in STREAM else 0


def probe_sites(points: HookPoints, layers: Layers = None) -> list[str]:
    """The TAE probe's input: attention and MLP outputs of the last 3/7 of the layers, 12 of the paper's 28."""
    last = slice(-max(1, round(points.n_layers * 3 / 7)), None)
    return points.select(SUBLAYER_OUTPUTS, last if layers is None else layers)
