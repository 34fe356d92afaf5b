"""Showing a model's text in a terminal."""

import re


def without_escapes(text: str) -> str:
    """Control characters could move the cursor or retitle the window."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)
