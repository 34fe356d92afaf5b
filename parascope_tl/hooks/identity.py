"""Which model an artefact was made with."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import ParascopeError


@dataclass(frozen=True)
class ModelIdentity:
    name: str
    revision: str | None
    processing: str
    """'unprocessed', or 'processed' once TransformerLens has folded or centred the weights."""
    fingerprint: str
    """Of the weights. It is the same in any folder, type and model class."""

    def __str__(self) -> str:
        return f"{self.name} ({self.processing} weights {self.fingerprint})"

    def require(self, other: "ModelIdentity", artefact: str) -> None:
        if (self.processing, self.fingerprint) != (other.processing, other.fingerprint):
            raise ParascopeError(
                f"{artefact} came from {self} and cannot be used with {other}. "
                "Load the model that it came from, or make it again with this one."
            )


def require_sites(needed: Sequence[str], held: Sequence[str], user: str, holder: str) -> None:
    missing = [site for site in needed if site not in held]
    if missing:
        raise ParascopeError(
            f"{user} needs {summarise_sites(missing)}, but {holder} holds {summarise_sites(held)}. "
            "Capture again with the sites that it needs, which are in its `.sites`."
        )


def summarise_sites(sites: Sequence[str]) -> str:
    if len(sites) <= 4:
        return ", ".join(sites) or "no sites"
    return f"{sites[0]}, {sites[1]} ... {sites[-1]} ({len(sites)} sites)"
