"""The error for anything that the caller can fix."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

_CHECK_THE_FOLDER = "Check that the folder holds all of its files, whole."
_CHECK_THE_NAME = (
    "Check that it is a folder or a Hugging Face name; if it is gated or private, request access on its page and run "
    "`hf auth login`."
)


class ParascopeError(ValueError):
    """A mistake in the input. The message names the cause and the fix."""


def require_positive(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise ParascopeError(f"{name} must be at least 1, not {count}.")


@contextmanager
def loading(kind: str, name: str, advice: str = "", failures: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turn the hub clients' many failures, and any further `failures`, into one message."""
    caught: tuple[type[Exception], ...] = (OSError, ValueError, RecursionError, SafetensorError, *failures)
    try:
        yield
    except ParascopeError:
        raise
    except caught as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        advice = advice or (_CHECK_THE_FOLDER if os.path.isdir(name) else _CHECK_THE_NAME)
        raise ParascopeError(f"Cannot load the {kind} {name!r}. {advice} Cause: {cause}") from error
