"""Oracle ParaScope: an oracle that writes the next paragraph from the boundary token's activations."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn

from .. import defaults
from ..errors import ParascopeError, require_positive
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
from .base import Decoder, slot_prompt, write_paragraphs
from .lora_autoencoder import Design as AutoencoderDesign
from .projection import Projection

FORMAT = Format("paragraph oracle", 2)
FILE, PROBE_FILE = "paragraph-oracle.safetensors", "probe.safetensors"
LAYOUT = adapter_layout(FORMAT, PROBE_FILE, FILE)
_SITE = "blocks.1.hook_resid_post"


@dataclass(frozen=True)
class OracleDesign:
    depths: tuple[int, ...] = defaults.ORACLE_DEPTHS
    """The layers that get a slot each, in percent of the depth."""
    standardise: bool = True
    """Whether their states are z-scored before they are injected."""
    scale: float = 2.0
    """The injection's strength."""
    wary: bool = False
    """Whether it trains on probe readings that are made as wrong as those of unseen rows are."""
    tokens: int = 32
    """How much of a paragraph it learns to write. It writes up to twice as much."""
    rank: int = 16

    def __post_init__(self) -> None:
        require_positive(tokens=self.tokens, rank=self.rank, depths=len(self.depths))
        if not all(0 <= depth <= 100 for depth in self.depths):
            raise ParascopeError(f"Depths are percentages from 0 to 100, not {list(self.depths)}.")


class Slots(nn.Module):
    """What is injected: a state for each layer and, with a probe, its reading of the activations."""

    def __init__(self, design: OracleDesign, scope: Scope, probe: Probe | None) -> None:
        super().__init__()
        self.design, self.sites = design, sites_of(layers_at(scope.n_layers, design.depths))
        d_model, self._read = scope.model.cfg.d_model, AutoencoderDesign()
        self.normaliser = Normaliser(len(self.sites) * d_model)
        self.projection = Projection(probe.shape[1], self._read.slots, d_model) if probe else None
        self.count = len(self.sites) + self._read.slots * bool(probe)

    def forward(self, states: Float[Tensor, "row input"], readings: Float[Tensor, "row width"] | None) -> list[Inject]:
        layers = len(self.sites)
        values = einops.rearrange(self.normaliser(states), "row (layer d) -> row layer d", layer=layers)
        hooks = [Inject(_SITE, at=list(range(1, layers + 1)), value=values, scale=self.design.scale, detach=True)]
        if self.projection:  # as the autoencoder has them, so that its adapter can be the start
            at = list(range(layers + 1, self.count + 1))
            hooks.append(Inject(self._read.site, at=at, value=self.projection(readings), scale=self._read.scale))
        return hooks


class OracleParaScope(Decoder):
    name = "oracle"

    def __init__(self, adapter: Adapter, slots: Slots, probe: Probe | None) -> None:
        self.adapter, self.slots, self.probe = adapter, slots.to(adapter.scope.device), probe
        self.sites = list(dict.fromkeys([*slots.sites, *(probe.sites if probe else ())]))
        self.prompt = slot_prompt(adapter.scope, slots.count)
        self.held_out = 1.0
        """The test share of the corpus that it was trained on."""
        self.record: dict[str, Any] = {}

    @torch.no_grad()
    def guess(self, acts: Activations, *, hooks: Sequence[Hook] = (), **settings: Any) -> list[list[str]]:
        scope = self.adapter.scope
        acts.model.require(scope.identity, "The capture")
        injections = self.slots(features_of(acts, self.slots.sites), self.probe.predict(acts) if self.probe else None)
        settings["max_tokens"] = min(settings.get("max_tokens", Sampling.max_tokens), 2 * self.slots.design.tokens)
        return write_paragraphs(scope, [self.prompt] * len(acts), [*injections, *hooks], **settings)

    def save(self, folder: str | Path) -> None:
        self.adapter.save(folder, LAYOUT)
        if self.probe:
            self.probe.save(Path(folder) / PROBE_FILE)
        manifest = {
            "model": asdict(self.adapter.scope.identity),
            "design": asdict(self.slots.design),
            "has_probe": bool(self.probe),
            "held_out": self.held_out,
            "record": self.record,
        }
        FORMAT.save(Path(folder) / FILE, self.slots.state_dict(), manifest)  # last: it marks the folder whole

    @classmethod
    def load(cls, scope: Scope, folder: str | Path) -> Self:
        tensors, manifest = FORMAT.load(Path(folder) / FILE)
        ModelIdentity(**manifest["model"]).require(scope.identity, f"The oracle in {folder}")
        probe = Probe.load(Path(folder) / PROBE_FILE) if manifest["has_probe"] else None
        slots = Slots(
            OracleDesign(**manifest["design"] | {"depths": tuple(manifest["design"]["depths"])}), scope, probe
        )
        slots.load_state_dict(tensors)
        loaded = cls(Adapter.load(scope, folder), slots, probe)
        loaded.held_out, loaded.record = manifest["held_out"], manifest["record"]
        return loaded
