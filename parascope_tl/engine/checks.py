"""What a model allows, found by running it on a few tokens. Each check runs once, when a call first needs it."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .. import private
from ..errors import ParascopeError
from ..hooks.attaching import attached
from ..hooks.hook_points import STREAM, SUBLAYER_OUTPUTS, HookPoints
from . import masks
from .backends import AdapterBackend, AnyCache, Backend, BridgeBackend, call_transformers
from .changes import users_hooks
from .kv_cache import KVCache, ModelCache, has_recurrent_layers
from .late_start import LateStart
from .unbridged import UnbridgedModel

Forward = Callable[..., Tensor]
CacheKind = Literal["buffers", "model", "none"]
Trace = dict[nn.Module | None, list[Tensor]]

# No model has this many heads, so a token axis cannot be taken for a head axis.
_TOKENS = list(range(5, 16))
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
# What a model raises when it cannot take a mask, cache or padding in our form.
_UNSUPPORTED = (RuntimeError, TypeError, ValueError, AttributeError, LookupError, AssertionError)


class ModelChecks:
    def __init__(self, backend: Backend, points: HookPoints) -> None:
        self._backend, self._points = backend, points
        self._device = next((w.device for w in backend.root.parameters() if not w.is_meta), torch.device("cpu"))
        self._takes_masks: dict[bool, bool] = {}
        self._late_starts: dict[int, LateStart | None] = {}
        self._sublayers_checked = False
        self.can_be_graphed = True

    @cached_property
    def unbridged(self) -> UnbridgedModel | str:
        """A model without the bridge that gives the same stream and logits, or why there can be none."""
        backend = self._backend
        if isinstance(backend, AdapterBackend):
            return backend.unbridged
        if not isinstance(backend, BridgeBackend) or backend.model.compatibility_mode:
            return "the model is a HookedTransformer, or a bridge in compatibility mode"
        if backend.is_split():
            return "the model is split over devices"
        # A fused matrix holds all the queries, then the keys and the values; or the three for each head in turn.
        for groups in dict.fromkeys([1, backend.model.cfg.n_key_value_heads or backend.model.cfg.n_heads]):
            unbridged = UnbridgedModel(backend.root, qkv_groups=groups)
            if set(backend.root.parameters()) - unbridged.known_weights:
                return "the bridge keeps its own copies of a weight matrix"
            if self._agree(unbridged, self._stream & unbridged.places.keys()):
                return unbridged
        return "the model gives other results without its bridge"

    def relays(self, point: nn.Module) -> bool:
        """Whether a hook at this point may run on the unbridged model."""
        if isinstance(self.unbridged, str) or point not in self.unbridged.places:
            return False
        return point in self._stream or point in self._inner_points

    @cached_property
    def is_recurrent(self) -> bool:
        config = self._backend.config
        try:
            return config is not None and has_recurrent_layers(config)
        except _UNSUPPORTED:
            return True

    @cached_property
    def has_attention(self) -> bool:
        return any(".attn." in name for name in self._backend.base_model.hook_dict)

    @cached_property
    def rope_switch(self) -> int | None:
        """The length past which LongRoPE changes its frequencies, for every row of the batch at once."""
        config = self._backend.config
        rope = (config and getattr(config.get_text_config(), "rope_parameters", None)) or {}
        kinds = [part for part in (rope, *rope.values()) if isinstance(part, dict)]
        return next((k["original_max_position_embeddings"] for k in kinds if k.get("rope_type") == "longrope"), None)

    def takes_masks(self, bridged: bool) -> bool:
        """Whether the model, with or without its bridge, follows an additive mask of ours with a bias in it."""
        if not bridged and self._is_standard:
            return self.takes_trees
        if bridged not in self._takes_masks:
            model = self._backend.root if bridged else self.unbridged.model  # type: ignore[union-attr]
            is_known = self._backend.config is not None and masks.has_known_windows(model)
            self._takes_masks[bridged] = is_known and self._holds(partial(self._follows_masks, model))
        return self._takes_masks[bridged]

    @cached_property
    def takes_trees(self) -> bool:
        """Whether tokens meet in attention alone, so that one batch row can hold several sequences."""
        if isinstance(self.unbridged, str) or not self._is_standard:
            return False
        model, tokens, positions = self.unbridged.model, [5, 6, 7, 8], [0, 1, 2, 1]
        return self._holds(lambda: _close(self._masked(model, tokens, positions), self._logits([[5, 8]])))

    def late_start(self, layer: int) -> LateStart | None:
        """How a pass can start at this layer, if the lower ones hand on nothing but the residual stream."""
        unbridged: Any = self.unbridged
        if layer not in self._late_starts:
            points = [self._points.by_name.get(f"blocks.{n}.hook_resid_pre") for n in range(layer + 1)]
            blocks = [unbridged.places[point][0] for point in points if point in unbridged.places]
            is_plain = len(blocks) == len(points) and not any("forward" in vars(block) for block in blocks)
            ways = [LateStart(blocks[:-1], blocks[-1], as_tuple) for as_tuple in (False, True)] if is_plain else []
            self._late_starts[layer] = next((way for way in ways if self._holds(partial(self._resumes, way))), None)
        return self._late_starts[layer]

    @cached_property
    def ignores_padding(self) -> bool:
        padded = [[-1, -1, -1, 5, 8], _TOKENS[:5]]
        return self._is_standard or self._holds(lambda: _close(self._logits(padded)[:1], self._logits([[5, 8]])))

    @cached_property
    def best_cache(self) -> CacheKind:
        if self._is_standard or self._holds(partial(self._steps_agree, lambda: self._buffers(3))):
            return "buffers"
        return "model" if self.has_model_cache else "none"

    @cached_property
    def has_model_cache(self) -> bool:
        return bool(self._backend.config) and (self._is_standard or self._holds(partial(self._steps_agree, ModelCache)))

    @cached_property
    def cache_bytes(self) -> tuple[int, int]:
        """What a row of the cache takes for each token, and for its recurrent states."""
        cache = self._buffers(1)
        with self._undisturbed():
            self._prefill(cache, [5])
        return cache.key_value_bytes, cache.recurrent_bytes

    @cached_property
    def score_sites(self) -> list[str]:
        """The hook points of the attention scores, if writing to them changes the result."""
        sites = [name for name in self._points.by_name if name.endswith(".attn.hook_attn_scores")]
        points = {self._points[site] for site in sites}
        logits = (self._trace(self._backend.forward, chosen, 0.0)[None][0] for chosen in (set(), points))
        return sites if self._holds(lambda: not torch.equal(*logits)) else []

    def require_additive_sublayers(self) -> None:
        if self._sublayers_checked:
            return
        points, kinds = self._points, ("hook_resid_pre", *SUBLAYER_OUTPUTS, "hook_resid_post")
        by_layer = [[points.by_name.get(f"blocks.{n}.{kind}") for kind in kinds] for n in range(points.n_layers)]
        written = {point for layer in by_layer for point in layer[1:-1] if point}
        trace = self._trace(self._backend.forward, written, 0.5, {p for layer in by_layer for p in layer if p})
        for layer, (*parts, after) in enumerate(by_layer):
            terms = [trace[point][0] for point in parts if point and trace[point]]
            if not _close(sum(terms), trace[after][0], max(float(term.float().norm()) for term in terms)):  # type: ignore[arg-type]
                raise ParascopeError(
                    f"In layer {layer} of {self._backend.model.cfg.model_name}, hook_attn_out and hook_mlp_out do not "
                    "add up to the change in the residual stream, so they cannot be read or patched as sub-layer "
                    "outputs. Use the residual states (hook_resid_post) with this model."
                )
        self._sublayers_checked = True

    @cached_property
    def _is_standard(self) -> bool:
        """Whether it has only the attention layers that transformers' cache and masks were made for."""
        root = self._backend.root
        if self._backend.config is None:
            return True
        has_plain_layers = masks.layer_kinds(root) <= _PLAIN_LAYERS and masks.has_known_windows(root)
        return private.has_standard_attention(root) and not self.is_recurrent and has_plain_layers

    @cached_property
    def _stream(self) -> set[nn.Module]:
        return {point for name, point in self._points.by_name.items() if name.rpartition(".")[2] in STREAM}

    @cached_property
    def _inner_points(self) -> set[nn.Module]:
        """The edges of the blocks' projections and norms, at which both models have the same tensor."""
        unbridged: Any = self.unbridged
        in_blocks = {point for name, point in self._points.by_name.items() if name.startswith("blocks.")}
        points = {p for p, (module, _) in unbridged.places.items() if p in in_blocks and not any(module.children())}
        expected, found = self._both_traces(unbridged, points, 1.0)
        same = {p for p in points if len(expected[p]) == len(found[p]) == 1 and _close(found[p][0], expected[p][0])}
        return same if self._agree(unbridged, same) else set()

    def _agree(self, unbridged: UnbridgedModel, points: Collection[nn.Module]) -> bool:
        """Whether both models give the same at these points and in the logits, when each point is written to."""
        try:
            expected, found = self._both_traces(unbridged, points, 0.9)
        except _UNSUPPORTED:
            return False
        return all(
            len(found[key]) == len(values) and all(map(_close, found[key], values)) for key, values in expected.items()
        )

    def _both_traces(
        self, unbridged: UnbridgedModel, points: Collection[nn.Module], factor: float
    ) -> tuple[Trace, Trace]:
        expected = self._trace(self._backend.forward, points, factor)
        with unbridged.relaying(points):
            return expected, self._trace(partial(call_transformers, unbridged.model), points, factor, follow=expected)

    def _trace(
        self,
        forward: Forward,
        written: Collection[nn.Module],
        factor: float,
        read: Collection[nn.Module] = (),
        follow: Trace | None = None,
    ) -> Trace:
        """What passes each point, and under None the logits. The `written` points are multiplied by `factor`.

        Where the run is near the one to `follow`, it goes on from that one's tensor, so that rounding does not add up.
        """
        trace: Trace = defaultdict(list)

        def record(point: nn.Module, output: Tensor, hook: Any) -> Tensor:
            if point in written and output.is_floating_point():
                output = torch.where(output > -1e4, output * factor, output)  # masked scores stay masked
            trace[point].append(output.clone())
            followed = follow[point][:1] if follow else []
            return followed[0].clone() if followed and _close(output, followed[0]) else output

        with self._undisturbed(), ExitStack() as stack:
            for point in {*written, *read}:
                stack.enter_context(attached(self._backend.model, point, "", partial(record, point), is_custom=True))
            trace[None] = [self._logits([_TOKENS], forward=forward)]
        return trace

    def _logits(
        self, rows: list[list[int]], cache: AnyCache = None, new: int = 0, forward: Forward | None = None
    ) -> Tensor:
        """After each row's last token. -1 is padding, and with `new` only that many last columns are run."""
        tokens = torch.tensor(rows, device=self._device)
        mask, last = tokens >= 0, torch.tensor([-1], device=self._device)
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
        forward = forward or self._quickest_forward()
        return forward(tokens.clamp(min=0)[:, -new:], mask, positions[:, -new:], cache, last)

    def _quickest_forward(self) -> Forward:
        unbridged = vars(self).get("unbridged")  # only if a call has asked for it
        is_there = isinstance(unbridged, UnbridgedModel)
        return partial(call_transformers, unbridged.model) if is_there else self._backend.forward  # type: ignore[union-attr]

    def _masked(self, model: Any, tokens: list[int], positions: list[int], bias: list[float] | None = None) -> Tensor:
        ids, places = torch.tensor([[tokens], [positions]], device=self._device)
        key_bias = None if bias is None else torch.tensor([bias], device=self._device)
        mask = masks.custom_mask(model, masks.ancestors(places), places, places, key_bias)
        return call_transformers(model, ids, mask, places, None, torch.tensor([-1], device=self._device))

    def _follows_masks(self, model: Any) -> bool:
        plain, biased = (self._masked(model, [5, 6, 7], [0, 1, 2], [0, bias, 0]) for bias in (0.0, 9.0))
        return _close(plain, self._logits([[5, 6, 7]])) and not torch.equal(plain, biased)

    def _resumes(self, start: LateStart) -> bool:
        run = partial(self._logits, [_TOKENS[:3], _TOKENS[3:6]])
        with start.upper_part(start.lower_part(run)):
            found = run()
        return torch.equal(found, run())

    def _buffers(self, columns: int) -> KVCache:
        return KVCache(self._backend.config, self._points.n_layers, 1, columns)

    def _prefill(self, cache: AnyCache, tokens: list[int]) -> None:
        row, places = torch.tensor([0]), (torch.zeros(len(tokens), dtype=torch.long), torch.arange(len(tokens)))
        if isinstance(cache, KVCache):
            cache.for_prefill(places, places, row, len(tokens))
        self._logits([tokens], cache)
        if isinstance(cache, KVCache):
            cache.keep_recurrent_states(row)

    def _steps_agree(self, make_cache: Callable[[], AnyCache]) -> bool:
        self._prefill(cache := make_cache(), [5])
        for column in (1, 2):
            if isinstance(cache, KVCache):
                cache.for_step(1, 0, column)
            logits = self._logits([_TOKENS[: column + 1]], cache, new=1)
        return _close(logits, self._logits([_TOKENS[:3]]))

    def _holds(self, check: Callable[[], bool]) -> bool:
        with self._undisturbed():
            try:
                return check()
            except _UNSUPPORTED:
                return False

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """No dropout or gradients, and the user's hooks neither see the check nor change it."""
        modules = {*self._backend.model.modules(), *self._backend.root.modules()}
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
            for module in modules:
                if module.training:
                    module.training = False
                    stack.callback(setattr, module, "training", True)
                for table in private.hook_tables(module):
                    if numbers := users_hooks(module, table):
                        stack.callback(table.update, table.copy())
                        stack.callback(table.clear)  # so that they come back in their order
                        for number in numbers:
                            del table[number]
            yield


def _close(found: Tensor, expected: Tensor, scale: float = 0.0) -> bool:
    tolerance = 1e-3 if expected.dtype == torch.float32 else 0.1
    scale = max(scale, float(expected.float().norm()))
    return found.shape == expected.shape and float((found - expected).float().norm()) <= tolerance * scale
