"""The forward passes of one call, each by the quickest way that its route allows."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn

from ..errors import ParascopeError
from ..hardware import is_out_of_memory
from ..hooks import positions
from ..hooks.attaching import CurrentPass, EditHook, KeyBias, PositionedHook
from ..hooks.positions import NEVER, NO_TOKENS, Sequences, TokenIndices, TokenMap
from . import masks
from .backends import AnyCache, Backend, Logits, Mask, Tokens, call_transformers
from .packing import PackedBatch, Places, Sharing, pack_by_length, pack_in_order
from .route import Route, Situation, Speedup


class RunningPass(threading.local):
    """Tells hooks what the pass that this thread is running holds: one of ours, or a user's direct call."""

    _ours: TokenMap | None = None
    _direct: TokenMap | None = None

    def ours(self) -> TokenMap | None:
        return self._ours

    def direct(self) -> TokenMap | None:
        return None if self._ours else self._direct

    def any(self) -> TokenMap:
        if token_map := self._ours or self._direct:
            return token_map
        raise ParascopeError(
            "An intervention fired where the tokens' positions are not known: outside a pass of the whole model, or "
            "on a recurrent model's own cache. Use scope.generate, or call scope.model on whole inputs."
        )

    @contextmanager
    def holding(self, token_map: TokenMap) -> Iterator[None]:
        before, self._ours = self._ours, token_map
        try:
            yield
        finally:
            self._ours = before

    def note_direct_call(self, token_map: TokenMap) -> None:
        self._direct = token_map

    def forget_direct_call(self) -> None:
        self._direct = None

    def last_prompts(self, rows: int) -> Sequences | None:
        """Of the direct call before this one, if this one can be its next step."""
        return self._direct.sequences if self._direct and len(self._direct.sequences) == rows else None


class Reader(PositionedHook):
    """Hands a copy of the vectors at the `wanted` tokens to `receive`."""

    def __init__(self, site: str, current_pass: CurrentPass, receive: Callable[[str, Tensor], None]) -> None:
        super().__init__(site, current_pass)
        self.wanted, self._receive = NO_TOKENS, receive

    def find(self, token_map: TokenMap) -> TokenIndices:
        return self.wanted

    def apply(self, activation: Tensor, hook: Any, token_map: TokenMap, indices: TokenIndices) -> None:
        view = positions.token_major(activation, token_map, self.site, hook)
        self._receive(self.site, positions.read(view, indices, token_map, self.site))


class ClearPadding(PositionedHook):
    """In float16, a padding token's scores can all overflow. Its NaN would spread through the masked values."""

    def find(self, token_map: TokenMap) -> TokenIndices:
        return (
            TokenIndices.at((token_map.positions < 0).nonzero(as_tuple=True)) if token_map.earliest < 0 else NO_TOKENS
        )

    def apply(self, activation: Tensor, hook: Any, token_map: TokenMap, indices: TokenIndices) -> Tensor:
        return activation.index_put(indices.on(activation.device), activation.new_zeros(()))


class Executor:
    def __init__(
        self,
        backend: Backend,
        unbridged: Any,
        route: Route,
        situation: Situation,
        running_pass: RunningPass,
        device: torch.device,
    ) -> None:
        assert situation.sequences is not None
        self.route, self.sequences, self.unbridged, self.device = route, situation.sequences, unbridged, device
        self.holding = running_pass.holding
        self._backend, self._biases = backend, situation.biases
        self._edits: list[EditHook | KeyBias] = [*situation.edits, *situation.biases]
        self._bridged_hooks = route.bridged_hooks if unbridged else list(situation.positioned)
        self._keeps_all_logits = any("unembed" in hook.site for hook in situation.positioned)
        self._first_edits = torch.full((len(self.sequences),), NEVER)
        for edit in self._edits:  # which also refuses a position that is out of range, before any work
            self._first_edits = self._first_edits.minimum(edit.targets.span(self.sequences)[0])

    @cached_property
    def edit_groups(self) -> list[int]:
        """A number for each sequence, the same for those whose edits have the same places and values."""
        groups = [0] * len(self.sequences)
        for edit in self._edits:
            if max(groups) + 1 == len(groups):
                break
            numbers: dict[Hashable, int] = {}
            groups = [
                numbers.setdefault(key, len(numbers))
                for key in zip(groups, edit.signatures(self.sequences), strict=True)
            ]
        return groups

    def pack(
        self, lists: Sequence[Sequence[int]], owners: Sequence[int] | None = None, most_rows: int | None = None
    ) -> Iterator[PackedBatch]:
        """The quickest passes over these token lists. `owners` names their sequences, by default one each."""
        route, owners = self.route, range(len(lists)) if owners is None else owners
        sequence_of, sharing = torch.tensor(owners), None
        if not route.uses(Speedup.REGROUPING):
            return pack_in_order(lists, sequence_of, most_rows if route.uses(Speedup.BATCHING) else 1)
        if route.uses(Speedup.PREFIX_TREE):
            groups = [self.edit_groups[owner] for owner in owners]
            sharing = Sharing(self._first_edits[sequence_of].tolist(), groups, self._backend.model.cfg.d_model)
        return pack_by_length(lists, sequence_of, self.device, sharing, most_rows, route.uses(Speedup.PADDING))

    def within_memory(self, packed: PackedBatch, run: Callable[[PackedBatch], None]) -> None:
        """Call `run` on the pass or, if memory runs out, on its halves. A failed call must have kept nothing."""
        rows, width = packed.tokens.shape
        try:
            return run(packed)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        if self.route.rows_are_watched or rows == 1:
            advice = "Lower batch_size" if rows > 1 else "Shorten the input"
            raise ParascopeError(f"Out of memory in a pass of {rows} x {width:,} tokens. {advice}.")
        for half in packed.halves():
            self.within_memory(half, run)

    def prefill(
        self, packed: PackedBatch, places: Places, cache: AnyCache = None, exact: Int[Tensor, " token"] | None = None
    ) -> Float[Tensor, "place vocab"]:
        """The logits at `places`. Those of the `exact` tokens are computed in float32, whatever the model's type."""
        token_map = packed.token_map(self.sequences)
        is_unbridged, mask = self._is_unbridged(token_map), self._prefill_mask(packed, token_map)
        batch, column = (index.to(self.device) for index in places)
        head = self.unbridged.get_output_embeddings() if is_unbridged else self._backend.unembedding()[0]
        with (
            self._sharing_lower_layers(packed) if cache is None else nullcontext(),
            nullcontext() if exact is None else head.register_forward_hook(partial(self._in_float32, exact)),
        ):
            if is_unbridged:
                with head.register_forward_pre_hook(lambda _, args: args[0][batch, column].unsqueeze(0)):
                    return self._run(packed.tokens, mask, token_map, cache, None)[0]
            columns, column = (None, column) if self._keeps_all_logits else column.unique(return_inverse=True)
            logits = self._run(packed.tokens, mask, token_map, cache, columns)
        return logits[batch.to(logits.device), column.to(logits.device)]

    def step(self, tokens: Tokens, mask: Mask, token_map: TokenMap, cache: AnyCache) -> Float[Tensor, "batch vocab"]:
        """The logits after one more token in each row. The caller may overwrite them."""
        if self.route.bias_in_mask:
            keys = torch.where(mask, mask.cumsum(dim=1) - 1, -1)
            mask = self._custom_mask(mask.unsqueeze(1), token_map.positions, keys, token_map.owners.expand_as(keys))
        logits = self._run(tokens, mask, token_map, cache, None)[:, -1]
        return logits.clone() if self.route.rows_are_watched else logits  # a plain hook may have kept the tensor

    def key_bias(self, owners: Int[Tensor, "batch key"], keys: Int[Tensor, "batch key"]) -> Tensor | None:
        """What later tokens' attention scores gain for these positions of these sequences, on the device."""
        biases = [bias.of_keys(self.sequences, owners, keys) for bias in self._biases]
        return torch.stack(biases).sum(dim=0).to(self.device) if biases else None

    def _prefill_mask(self, packed: PackedBatch, token_map: TokenMap) -> Any:
        if not (packed.branches or self.route.bias_in_mask):
            return packed.mask
        keys = token_map.positions
        return self._custom_mask(masks.ancestors(keys.to(self.device)), keys, keys, token_map.owners)

    def _sharing_lower_layers(self, packed: PackedBatch) -> AbstractContextManager:
        """Copies of an input, as in a patching grid, are computed once up to the first layer that has a hook."""
        may_share = self.route.first_hooked_layer and not torch.is_grad_enabled()
        copies = may_share and packed.without_copies(self._bias_kinds)
        if not copies or not (start := self.route.late_start()):
            return nullcontext()
        fewer, sources = copies
        token_map = fewer.token_map(self.sequences)
        run = partial(self._run, fewer.tokens, self._prefill_mask(fewer, token_map), token_map, None, None)
        return start.upper_part(start.lower_part(run)[*sources.to(self.device)])

    @cached_property
    def _bias_kinds(self) -> list[Hashable]:
        """Equal for the sequences whose attention is biased alike, which it is in every layer."""
        return list(zip([0] * len(self.sequences), *(b.signatures(self.sequences) for b in self._biases), strict=True))

    def _custom_mask(self, visible: Tensor, queries: Tensor, keys: Tensor, owners: Tensor) -> Any:
        bias = self.key_bias(owners, keys)
        visible, queries, keys = (tensor.to(self.device) for tensor in (visible, queries, keys))
        return masks.custom_mask(self._backend.root, visible, queries, keys, bias)

    def _run(self, tokens: Tokens, mask: Any, token_map: TokenMap, cache: AnyCache, columns: Tensor | None) -> Logits:
        is_unbridged = self._is_unbridged(token_map)
        forward = partial(call_transformers, self.unbridged) if is_unbridged else self._backend.forward
        mask = mask.to(self.device) if isinstance(mask, Tensor) else mask
        with self.holding(token_map):
            logits = forward(
                tokens.to(self.device), mask, token_map.positions.clamp(min=0).to(self.device), cache, columns
            )
        for hook in self._bridged_hooks:
            if not hook.fired and hook.find(token_map):
                raise ParascopeError(f"{hook.site} exists but never fires in this model. Choose another site.")
        return logits

    def _is_unbridged(self, token_map: TokenMap) -> bool:
        return self.unbridged is not None and not any(hook.find(token_map) for hook in self._bridged_hooks)

    def _in_float32(
        self, tokens: Int[Tensor, " token"], head: nn.Module, args: tuple, logits: Shaped[Tensor, "... vocab"]
    ) -> Tensor:
        """In bfloat16, a logit near 20 moves in steps of 0.125."""
        usual, weight, bias = self._backend.unembedding()
        is_plain = not any(usual.children()) and not weight.is_meta and weight.dtype == logits.dtype
        if logits.dtype == torch.float32 or not is_plain:
            return logits
        tokens = tokens.to(weight.device)
        exact = nn.functional.linear(
            args[0].float(), weight[tokens].float(), None if bias is None else bias[tokens].float()
        )
        return logits.float().index_copy_(-1, tokens, exact)
