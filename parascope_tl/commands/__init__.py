"""One file per command, with its options beside what it does. A file added here is a command at once.

These files import torch and pandas only inside functions, so that --help and a wrong flag are answered at once.
The files that begin with an underscore hold what the commands share.
"""

import importlib
import inspect
import pkgutil

from ._base import Command, Experiment, Results

__all__ = ["Command", "Experiment", "Results", "find_commands"]


def find_commands() -> dict[str, type[Command]]:
    """Every command in this package, by the name that the user types."""
    names = [file.name for file in pkgutil.iter_modules(__path__) if not file.name.startswith("_")]
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    classes = [member for module in modules for _, member in inspect.getmembers(module, inspect.isclass)]
    return {member.name: member for member in classes if issubclass(member, Command) and "name" in vars(member)}
