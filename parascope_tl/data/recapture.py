"""Adding to stored rows the sites that they lack."""

from collections.abc import Sequence
from dataclasses import replace

from ..hooks.activations import Activations
from ..scope import Scope


def with_sites(scope: Scope, acts: Activations, sites: Sequence[str]) -> Activations:
    """The same boundary rows with all of `sites`. The documents are run again only if one is missing."""
    if not (missing := [site for site in sites if site not in acts.sites]):
        return acts
    acts.model.require(scope.identity, "The capture")
    fresh, numbers = scope.capture(list(acts.documents.values()), missing), list(acts.documents)
    places = {(numbers[row.document], row.paragraph): place for place, row in enumerate(fresh.rows)}
    fresh = fresh[[places[row.document, row.paragraph] for row in acts.rows]]
    return replace(acts, tensors=acts.tensors | fresh.tensors)
