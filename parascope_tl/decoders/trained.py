"""The folder that `parascope-tl train` or `paragraph-decoding` leaves."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from ..data.corpus import Corpus
from ..errors import ParascopeError
from ..oracle.asking import Oracle
from ..probes.probe import Probe
from ..scope import Scope
from .autoencoder import Autoencoder
from .lora_autoencoder import LoraAutoencoder
from .oracle import FILE, OracleParaScope, TrainedOracle
from .sonar import Sonar
from .tae import TAE

CORPUS, AUTOENCODER, PARAGRAPH_ORACLE, ORACLE = "corpus", "autoencoder", "paragraph-oracle", "oracle"
LOGITS_ORACLE = "logits-oracle"
PROBE, CONTEXT_PROBE = "probe.safetensors", "context-probe.safetensors"


class Trained:
    """The folder that `parascope-tl train` or `paragraph-decoding` made.

    Each part loads when it is asked for, and is refused if it was made for another model.

    Args:
        folder: That folder.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        if not (self.folder / CORPUS).is_dir():
            raise ParascopeError(f"{folder} holds no trained decoders. Make them: parascope-tl train --out {folder}")

    @cached_property
    def corpus(self) -> Corpus:
        """The documents that the parts were trained on."""
        return Corpus(self.folder / CORPUS)

    @cached_property
    def probe(self) -> Probe:
        """The probe of TAE ParaScope."""
        return Probe.load(self.folder / PROBE)

    @property
    def has_paragraph_oracle(self) -> bool:
        """Whether an Oracle ParaScope has finished training there."""
        return (self.folder / PARAGRAPH_ORACLE / FILE).exists()

    @property
    def autoencoder_name(self) -> str:
        """Where its autoencoder is: in the folder, unless the run was given another."""
        config = self.folder / "config.json"
        options = json.loads(config.read_text(encoding="utf-8"))["options"] if config.exists() else {}
        return options.get("autoencoder") or str(self.folder / AUTOENCODER)

    def autoencoder(self, scope: Scope) -> Autoencoder:
        """The text autoencoder.

        Args:
            scope: The corpus's model, which is shared if the autoencoder writes with it.
        """
        return load_autoencoder(self.autoencoder_name, scope)

    def tae(self, scope: Scope) -> TAE:
        """TAE ParaScope.

        Args:
            scope: The corpus's model.
        """
        self.probe.origin.model.require(scope.identity, f"The probe in {self.folder}")
        return TAE(self.probe, self.autoencoder(scope))

    def paragraph_oracle(self, scope: Scope) -> TrainedOracle:
        """Oracle ParaScope.

        Args:
            scope: The corpus's model.
        """
        return OracleParaScope.load(scope, self.folder / PARAGRAPH_ORACLE)

    def oracle(self, scope: Scope) -> Oracle:
        """The oracle that answers questions.

        Args:
            scope: The corpus's model.
        """
        if not (self.folder / ORACLE).is_dir():
            raise ParascopeError(f"{self.folder} has no oracle for questions. `parascope-tl train` makes one.")
        return Oracle.load(scope, self.folder / ORACLE)

    def __repr__(self) -> str:
        return f"Trained({str(self.folder)!r})"


def load_autoencoder(name: str, scope: Scope | None, device: Any = None, **options: Any) -> Autoencoder:
    """From a folder, or 'sonar'. It shares `scope`'s weights if it writes with that model."""
    device = scope.device if scope else device
    return Sonar.load(device) if name.casefold() == "sonar" else LoraAutoencoder.load(name, scope, device, **options)
