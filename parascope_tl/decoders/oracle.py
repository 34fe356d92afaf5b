"""Oracle ParaScope: a LoRA adapter that has learnt to write the next paragraph from the boundary token's states."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Unpack

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn

from ..errors import require_positive
from ..files.formats import Format
from ..hooks.activations import Activations
from ..hooks.identity import ModelIdentity
from ..hooks.interventions import Hook, Inject
from ..oracle.adapter import Adapter
from ..oracle.config import layers_at, sites_of
from ..oracle.jobs import adapter_layout
from ..probes.probe import Normaliser, Probe, features_of
from ..scope import Scope
from ..text.sampling import Sampling
from .base import Decoder, DecodingOptions, write_paragraphs
from .guided import SLOT_BIAS, keyword_prompt, slot_hooks
from .keywords import Keywords, TypicalStates
from .lora_autoencoder import AutoencoderConfig, Projection, slot_prompt

FORMAT = Format("paragraph oracle", 2)
FILE, _PROBE_FILE = "paragraph-oracle.safetensors", "probe.safetensors"
LAYOUT = adapter_layout(FORMAT, _PROBE_FILE, FILE)
LOGITS_ORACLE_NAME = "oracle, logits only"


@dataclass(frozen=True)
class OracleParaScopeConfig:
    """The shape of an Oracle ParaScope.

    Args:
        tokens: How much of a paragraph it learns to write.
        rank: The rank of the LoRA adapter.
        keyword_count: The most keywords in its prompt.
        bias: What is added to later tokens' attention scores for the slot.
        logits_only: Make the control, which gets the keywords and the final state alone.
    """

    tokens: int = 32
    rank: int = 16
    keyword_count: int = 6
    bias: float = SLOT_BIAS
    logits_only: bool = False

    def __post_init__(self) -> None:
        require_positive(tokens=self.tokens, rank=self.rank, keyword_count=self.keyword_count)


class TrainedOracle(Decoder):
    """What an Oracle ParaScope of any format version has."""

    name = "oracle"
    held_out = 1.0
    """The test share of the corpus that it was trained on."""
    seen_texts: str | None = None
    """That corpus's `seen_texts`."""
    record: dict[str, Any]
    """How it was trained: its `rows`, the `seconds` and each step's loss, as `losses`."""


class OracleParaScope(TrainedOracle):
    """The prompt of `GuidedContinuation`, read by a trained adapter. `train_paragraph_oracle` makes one.

    Args:
        scope: The model that the activations come from.
        adapter: The LoRA adapter on that model.
        config: Its shape.
        typical: The states that its keywords were chosen against in training. By default they are measured now.
    """

    def __init__(
        self, scope: Scope, adapter: Adapter, config: OracleParaScopeConfig, typical: TypicalStates | None = None
    ) -> None:
        self.adapter, self.config, self.record = adapter, config, {}
        self._keywords = Keywords(scope, config.keyword_count, typical)
        self.sites = self._keywords.sites if config.logits_only else scope.sites()
        self.name = LOGITS_ORACLE_NAME if config.logits_only else "oracle"

    def prompts(self, acts: Activations) -> list[list[int]]:
        """Each row's prompt: its keywords, and then the slot.

        Args:
            acts: One position a row, at all of the decoder's `sites`.
        """
        return [keyword_prompt(self.adapter.scope, words) for words in self._keywords.words(acts)]

    def hooks(self, acts: Activations) -> list[Hook]:
        """The edits that fill the slot of each row's prompt.

        Args:
            acts: As in `prompts`.
        """
        return slot_hooks(acts, list(self.sites), 0.0 if self.config.logits_only else self.config.bias)

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        return write_paragraphs(self.adapter.scope, self.prompts(acts), self.hooks(acts), **settings)

    def save(self, folder: str | Path) -> None:
        """Write a PEFT adapter, and a file with all else that the oracle needs.

        Args:
            folder: Where they go.
        """
        self.adapter.save(folder, LAYOUT)
        manifest = {
            "model": asdict(self.adapter.scope.identity),
            "config": asdict(self.config),
            "held_out": self.held_out,
            "seen_texts": self.seen_texts,
            "record": self.record,
        }
        FORMAT.save(Path(folder) / FILE, vars(self._keywords.typical), manifest)  # last: it marks the folder whole

    @classmethod
    def load(cls, scope: Scope, folder: str | Path) -> TrainedOracle:
        """Open a saved oracle. One of format version 1 decodes as it did, with the injection that it was trained on.

        Args:
            scope: The model that it was trained on.
            folder: Where it was saved.
        """
        tensors, manifest = FORMAT.load(Path(folder) / FILE)
        ModelIdentity(**manifest["model"]).require(scope.identity, f"The oracle in {folder}")
        adapter = Adapter.load(scope, folder)
        oracle: TrainedOracle
        if "config" in manifest:
            oracle = cls(scope, adapter, OracleParaScopeConfig(**manifest["config"]), TypicalStates(**tensors))
        else:
            probe = Probe.load(Path(folder) / _PROBE_FILE) if manifest["has_probe"] else None
            oracle = _Version1Oracle(adapter, manifest["design"], tensors, probe)
        oracle.held_out, oracle.seen_texts = manifest["held_out"], manifest.get("seen_texts")
        oracle.record = manifest["record"]
        return oracle


class _Version1Oracle(TrainedOracle):
    """It adds z-scored states at layer 1 and, with a probe, the probe's prediction as the autoencoder gets it."""

    def __init__(
        self, adapter: Adapter, design: dict[str, Any], tensors: dict[str, Tensor], probe: Probe | None
    ) -> None:
        scope, self._autoencoder = adapter.scope, AutoencoderConfig()
        self.adapter, self.design, self.probe = adapter, design, probe
        self._layer_sites = sites_of(layers_at(scope.n_layers, design["depths"]))
        self.sites = list(dict.fromkeys([*self._layer_sites, *(probe.sites if probe else ())]))
        self._maps = nn.ModuleDict({"normaliser": Normaliser(len(self._layer_sites) * scope.model.cfg.d_model)})
        if probe:
            self._maps["projection"] = Projection(*tensors["projection.weight"].shape)
        self._maps.load_state_dict(tensors)
        self._maps.to(scope.device)

    @torch.no_grad()
    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        scope, layers = self.adapter.scope, len(self._layer_sites)
        acts.model.require(scope.identity, "The capture")
        states = self._maps["normaliser"](features_of(acts, self._layer_sites))
        states = einops.rearrange(states, "row (layer d_model) -> row layer d_model", layer=layers)
        slots = list(range(1, 1 + layers + self._autoencoder.slots * bool(self.probe)))
        hooks = [Inject("blocks.1.hook_resid_post", at=slots[:layers], value=states, scale=self.design["scale"])]
        if self.probe:
            predicted: Float[Tensor, "row slot d_model"] = self._maps["projection"](self.probe.predict(acts))
            hooks += [Inject(self._autoencoder.site, at=slots[layers:], value=predicted, scale=self._autoencoder.scale)]
        settings["max_tokens"] = min(settings.get("max_tokens", Sampling.max_tokens), 2 * self.design["tokens"])
        return write_paragraphs(scope, [slot_prompt(scope, len(slots))] * len(acts), hooks, **settings)
