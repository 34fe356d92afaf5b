"""Makes docs/api.md from the docstrings of what each package exports."""

import dataclasses
import importlib
import inspect
import re
from functools import cached_property
from typing import Protocol

PACKAGES = [
    "",
    ".text",
    ".hooks",
    ".data",
    ".probes",
    ".decoders",
    ".oracle",
    ".scoring",
    ".analysis",
    ".viz",
    ".files",
]
# A function with its module's name cannot be exported by the package.
ALSO = {".analysis": [("model_sweep", "parascope_tl.analysis.model_sweep")]}
OPENING = """# API

Every public name, by the package that exports it. This page is made from the docstrings, which `help()` also shows.
After changing one, run `REWRITE_DOCS=1 pytest tests/test_docs.py -k api`.
"""


def exports():
    """(package, name, object), each object once, under the first package that has it."""
    seen = set()
    for suffix in PACKAGES:
        package = importlib.import_module(f"parascope_tl{suffix}")
        named = [(name, getattr(package, name)) for name in package.__all__]
        named += [(name, getattr(importlib.import_module(module), name)) for name, module in ALSO.get(suffix, ())]
        for name, value in named:
            if (inspect.isclass(value) or inspect.isfunction(value)) and value not in seen:
                seen.add(value)
                yield package.__name__, name, value


def members(cls):
    """Its own public methods and properties that have a docstring. The others override one, or are internal."""
    for name, member in vars(cls).items():
        is_property = isinstance(member, property | cached_property)
        if name[0] != "_" and (is_property or inspect.isroutine(member)):
            target = member if is_property else getattr(cls, name)
            if target.__doc__:
                yield name, target


def parameters(value):
    has_none = inspect.isclass(value) and (issubclass(value, Exception | dict) or Protocol in value.__bases__)
    if has_none or isinstance(value, property | cached_property):
        return None
    found = inspect.signature(value).parameters.values()
    return [one for one in found if one.name not in ("self", "cls") and one.name[0] != "_"]


def undocumented(value):
    """The arguments that a docstring does not name. A class may leave them to its parents, or to `__init__`."""
    owners = [*value.__mro__, value.__init__] if inspect.isclass(value) else [value]
    text = "\n".join(owner.__doc__ or "" for owner in owners)
    named = set(re.findall(r"(?m)^\s+\**(\w+):", text))
    if "settings" in named:
        named |= set(importlib.import_module("parascope_tl.text").SamplingOptions.__annotations__)
    return [one.name for one in parameters(value) or () if one.name not in named]


def _call(name, value):
    if (found := parameters(value)) is None:
        return name
    shown = [one.replace(annotation=one.empty, default=_default(one)) for one in found]
    return name + str(inspect.Signature(shown))


class _Shown(str):
    __repr__ = str.__str__


def _default(parameter):
    default = parameter.default
    if default is parameter.empty or isinstance(default, bool | int | float | str | None):
        return default
    is_plain = isinstance(default, tuple) and not any(map(dataclasses.is_dataclass, default))
    return default if is_plain else _Shown(getattr(default, "__name__", "..."))


def _text(value):
    """A Google-style docstring as Markdown."""
    text, *sections = re.split(r"(?m)^(Args|Returns|Raises|Yields):\n", inspect.cleandoc(value.__doc__))
    parts = [text.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        entries = [" ".join(entry.split()) for entry in re.split(r"\n(?= {4}\S)", body.rstrip())]
        if title == "Args":
            parts.append("\n".join(re.sub(r"^([*\w]+):", r"- `\1`:", entry) for entry in entries))
        else:
            parts.append(f"{title}: {' '.join(entries)}")
    return "\n\n".join(parts)


def page():
    parts, last = [OPENING.strip()], None
    for package, name, value in exports():
        parts += [f"## {package}"] * (package != last)
        parts += [f"### {name}", f"`{_call(name, value)}`", _text(value)]
        for member, target in members(value) if inspect.isclass(value) else ():
            parts += [f"**`{_call(f'{name}.{member}', target)}`**", _text(target)]
        last = package
    return "\n\n".join(parts) + "\n"
