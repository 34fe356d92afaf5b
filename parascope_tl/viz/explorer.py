"""The two homes of the explorer's front end: a live widget, and a page that carries its readings."""

import uuid
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from .views import script_json

_SCRIPT, _STYLE = (files(__package__).joinpath(f"explorer.{kind}").read_text("utf-8") for kind in ("js", "css"))
_MARK = "data-saved-explorer"


class ExplorerWidget(anywidget.AnyWidget):
    """`page` holds the documents and the decoders' names. Requests and readings travel as messages."""

    _esm, _css = _SCRIPT, _STYLE
    page = traitlets.Dict().tag(sync=True)


@dataclass(frozen=True, repr=False)
class ExplorerView:
    """The explorer with its readings made in advance. It needs no kernel and no connection.

    Args:
        page: The documents and the decoders' names.
        messages: The readings, as a kernel would have sent them.
    """

    page: dict[str, Any]
    messages: list[dict[str, Any]]

    def fragment(self) -> str:
        """HTML that holds all that it needs."""
        name = f"view-{uuid.uuid4().hex}"
        start = f'showSaved(document.getElementById("{name}"), {script_json(self.page)}, {script_json(self.messages)})'
        return f'<style>{_STYLE}</style><div id="{name}" {_MARK}></div><script type="module">{_SCRIPT}{start}</script>'

    def _repr_html_(self) -> str:
        return self.fragment()


def holds_explorer(path: Path) -> bool:
    return f'" {_MARK}></div>'.encode() in path.read_bytes()
