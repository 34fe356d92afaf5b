"""A document and a decoder for the explorer's tests, also inside a Jupyter kernel."""

import parascope_tl as pt

MARKUP = ["</script>", "<img src=x>", "<!--<script>", "&amp;", "<script>window.ran=1</script>", "$x^2$"]
HOSTILE = " ".join(MARKUP)
PROMPT, REPLY = "Write about the sea", "The tide rises.\n\nThe moon pulls the sea."
FAULTY_TOKEN = 2


class Scripted(pt.Continuation):
    """Gives markup and the token's position. It fails at one token, and while `is_endless` it never ends."""

    name = "scripted <img src=x>"
    is_endless = False

    def __init__(self, scope, fault=RuntimeError):
        super().__init__(scope, sites="hook_mlp_out")
        self.fault, self.batches = fault, []

    def guess(self, acts, **settings):
        self.batches.append([row.position for row in acts.rows])
        while self.is_endless:
            super().guess(acts, **settings)
        if FAULTY_TOKEN in self.batches[-1]:
            super().guess(acts, **settings | {"hooks": [(self.sites[0], self._fail)]})
        return [[f"{HOSTILE} at {position}."] for position in self.batches[-1]]

    def _fail(self, activation, hook):
        raise self.fault(f"No good: {HOSTILE}")


def hook_count(scope):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in scope.model.modules())
