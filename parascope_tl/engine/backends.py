"""Everything that differs between TransformerBridge and HookedTransformer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import einops
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer, GenerationConfig

from ..errors import ParascopeError, loading
from ..hooks.identity import is_processed
from .kv_cache import KVCache, holds_only_keys_and_values

Tokens = Int[Tensor, "batch token"]
Mask = Bool[Tensor, "batch key"]
Logits = Float[Tensor, "batch token vocab"]
OnCall = Callable[[Tensor, Tensor | None, int], None]
"""Receives a call's tokens, its attention mask if it has one, and how many tokens are cached."""


class ModelClass(ABC):
    generation_config: Any
    is_plain = False
    """Whether `root` is an unbridged transformers model, which needs no twin."""

    def __init__(self, model: Any, root: nn.Module, tokenizer: Any) -> None:
        self.model = model
        self.base_model = model
        """The TransformerLens model whose identity this has: under an adapter, the one beneath it."""
        self.tokenizer = tokenizer or _untouched(model.tokenizer)
        self.root: Any = root
        """The module that holds every weight."""

    @abstractmethod
    def forward(self, tokens: Tokens, mask: Mask, cache: KVCache | None, keep: int) -> Logits:
        """Logits of at least the last `keep` tokens; 0 keeps all."""

    @abstractmethod
    def watch_calls(self, on_call: OnCall) -> list[RemovableHandle]:
        """Report the calls that a user makes on the model directly."""

    def is_processed(self) -> bool:
        return is_processed(self.base_model)

    def is_split(self) -> bool:
        """Whether a device map has put its parts in several places."""
        return len(set(getattr(self.root, "hf_device_map", {}).values())) > 1

    def eos_tokens(self) -> frozenset[int]:
        declared = self.generation_config.eos_token_id
        tokens = [self.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        return frozenset(token for token in tokens if token is not None)


def _untouched(altered: Any) -> Any:
    if altered is None:
        raise ParascopeError("The model has no tokenizer. Pass one: Scope(model, tokenizer=...).")
    if not altered.name_or_path:
        return altered
    with loading("tokenizer", altered.name_or_path):
        fresh = AutoTokenizer.from_pretrained(altered.name_or_path, trust_remote_code=False)
    fresh.chat_template = altered.chat_template
    return fresh


def call_transformers(model: Any, tokens: Tokens, mask: Mask, cache: KVCache | None, keep: int) -> Logits:
    return model(
        input_ids=tokens,
        attention_mask=mask,
        position_ids=(mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :],
        past_key_values=cache,
        use_cache=cache is not None,
        logits_to_keep=keep,
        output_attentions=False,
    ).logits


class Bridge(ModelClass):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, model.original_model, tokenizer)
        config = model.original_model.config
        if config.is_encoder_decoder or not holds_only_keys_and_values(config.get_text_config()):
            raise ParascopeError(
                f"{model.cfg.model_name} has an encoder or recurrent layers. Use a causal attention decoder."
            )
        self.generation_config = model.original_model.generation_config

    def forward(self, tokens: Tokens, mask: Mask, cache: KVCache | None, keep: int) -> Logits:
        return call_transformers(self.root, tokens, mask, cache, keep)

    def watch_calls(self, on_call: OnCall) -> list[RemovableHandle]:
        def report(module: nn.Module, args: tuple, kwargs: dict) -> None:
            inputs = [*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
            cache = kwargs.get("past_key_values")
            tokens = next(given for given in inputs if given is not None)
            on_call(tokens, kwargs.get("attention_mask"), 0 if cache is None else cache.get_seq_length())

        return [self.root.register_forward_pre_hook(report, with_kwargs=True)]


class Hooked(ModelClass):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, model, tokenizer)
        try:
            self.generation_config = GenerationConfig.from_pretrained(self.tokenizer.name_or_path)
        except (OSError, ValueError):  # many models ship none
            self.generation_config = GenerationConfig()

    def forward(self, tokens: Tokens, mask: Mask, cache: KVCache | None, keep: int) -> Logits:
        lens_cache = None if cache is None else _LensCache(cache, mask.long(), self.model.cfg)
        own_mask = mask[:, -tokens.shape[1] :].long()
        with self.model.unembed.register_forward_pre_hook(lambda _, args: args[0][:, -keep:]):
            return self.model(tokens, attention_mask=own_mask, past_kv_cache=lens_cache)

    def watch_calls(self, on_call: OnCall) -> list[RemovableHandle]:
        # `generate` and `run_with_hooks` bypass the model's own __call__, so listen at its first modules.
        embedded: list[Tensor] = []

        def before_embed(module: nn.Module, args: tuple) -> None:
            embedded[:] = args[:1]
            on_call(args[0], None, 0)

        def before_block(module: nn.Module, args: tuple, kwargs: dict) -> None:
            entry = kwargs.get("past_kv_cache_entry")
            tokens = embedded.pop() if embedded and embedded[0].shape == args[0].shape[:2] else args[0]
            on_call(tokens, kwargs.get("attention_mask"), 0 if entry is None else entry.past_keys.shape[1])

        return [
            self.model.embed.register_forward_pre_hook(before_embed),
            self.model.blocks[0].register_forward_pre_hook(before_block, with_kwargs=True),
        ]


class _LensCache:
    """A KVCache in the shape that HookedTransformer asks for."""

    def __init__(self, cache: KVCache, mask: Int[Tensor, "batch key"], cfg: Any) -> None:
        self._cache, self._mask = cache, mask
        heads = cfg.n_key_value_heads or cfg.n_heads
        # Only its shape is read.
        self._past = torch.empty(len(mask), cache.get_seq_length(), heads, cfg.d_head, device="meta")

    def append_attention_mask(self, new_columns: Tensor) -> Int[Tensor, "batch key"]:
        return self._mask

    def __getitem__(self, layer: int) -> "_LensCacheEntry":
        return _LensCacheEntry(self._cache.layers[layer], self._past)


class _LensCacheEntry:
    def __init__(self, layer: Any, past_keys: Float[Tensor, "batch token head d_head"]) -> None:
        self._layer, self.past_keys = layer, past_keys

    def append(self, *states: Float[Tensor, "batch token head d_head"]) -> list[Tensor]:
        whole = self._layer.update(*(einops.rearrange(new, "b token head d -> b head token d") for new in states))
        return [einops.rearrange(held, "b head token d -> b token head d") for held in whole]


def wrap(model: Any, tokenizer: Any) -> ModelClass:
    if isinstance(model, ModelClass):
        return model
    if isinstance(model, TransformerBridge):
        return Bridge(model, tokenizer)
    # By name, because TransformerLens 4 no longer has the class.
    if any(base.__name__ == "HookedTransformer" for base in type(model).__mro__):
        return Hooked(model, tokenizer)
    raise ParascopeError(
        f"Scope wraps a TransformerBridge or a HookedTransformer, not a {type(model).__name__}. "
        "For a name or folder, use Scope.load."
    )
