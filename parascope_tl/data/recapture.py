"""Adding to stored rows the sites that they lack."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import ParascopeError
from ..hooks.activations import Activations
from ..hooks.identity import OPAQUE, summarise_sites
from ..scope import Scope


def with_sites(scope: Scope, acts: Activations, sites: Sequence[str]) -> Activations:
    """The same boundary rows with all of `sites`. The documents are run again only if one is missing."""
    if not (missing := [site for site in sites if site not in acts.sites]):
        return acts
    acts.model.require(model := scope.identity, "The capture")
    if acts.model.edits != model.edits or model.edits == OPAQUE:
        raise ParascopeError(
            f"These rows lack {summarise_sites(missing)}, and the hooks now on the model are not provably those that "
            "they were made under. Use the same built-in interventions as then, or store those sites from the start."
        )
    fresh, numbers = scope.capture(list(acts.documents.values()), missing), list(acts.documents)
    places = {(numbers[row.document], row.paragraph): place for place, row in enumerate(fresh.rows)}
    fresh = fresh[[places[row.document, row.paragraph] for row in acts.rows]]
    return replace(acts, tensors=acts.tensors | fresh.tensors)
