"""The error for anything that the caller can fix."""

from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError


class ParascopeError(ValueError):
    """A mistake in the input. The message names the cause and the fix."""


def require_positive(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise ParascopeError(f"{name} must be at least 1, not {count}.")


@contextmanager
def loading(kind: str, name: str) -> Iterator[None]:
    """Turn the hub clients' many failures into one message."""
    try:
        yield
    except ParascopeError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ParascopeError(
            f"Cannot load the {kind} {name!r}. Check that it is a folder or a Hugging Face name; if it is "
            f"gated or private, request access on its page and run `hf auth login`. Cause: {cause}"
        ) from error
