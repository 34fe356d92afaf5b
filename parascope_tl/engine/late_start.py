"""A pass in two parts, so that rows which differ only by their edits share the layers below the first edit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor, nn

from .unbridged import on_input

Stream = Float[Tensor, "batch token d_model"]


class EndOfPass(BaseException):
    """Ends a pass early. Not an Exception, so that no library on the way swallows it."""


@dataclass(frozen=True)
class LateStart:
    skipped: Sequence[nn.Module]
    first: nn.Module
    gives_tuple: bool
    """Whether the model expects a tuple from a block."""

    def lower_part(self, run: Callable[[], object]) -> Stream:
        """Run a pass up to the first block that is not skipped, and give that block's input."""
        reached = []

        def stop(stream: Stream) -> Stream:
            reached.append(stream)
            raise EndOfPass

        with on_input(self.first, stop, prepend=True), suppress(EndOfPass):
            run()
        return reached[0]

    @contextmanager
    def upper_part(self, stream: Stream) -> Iterator[None]:
        """In the block, a pass goes on from these states."""

        def skip(hidden_states: Stream, *args: object, **kwargs: object) -> object:
            return (hidden_states, None) if self.gives_tuple else hidden_states

        with on_input(self.first, lambda _: stream, prepend=True), ExitStack() as stack:
            for block in self.skipped:
                vars(block)["forward"] = skip
                stack.callback(vars(block).pop, "forward")
            yield
