"""The `parascope-tl` command, and the entry point of the experiment scripts."""

import difflib
import gc
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import MISSING, fields

import tyro

from .commands import Command, Experiment, find_commands
from .errors import ParascopeError

_PROGRAM = "parascope-tl"
_PURPOSE = "Read what a language model is about to write from its activations."
_SECTIONS = ("First steps", "Oracles", "Experiments", "Stages")


def main(args: Sequence[str] | None = None) -> None:
    """Run the command that `args` names. They are by default those of the process."""
    args = list(sys.argv[1:] if args is None else args)
    commands = find_commands()
    for words in (1, 2):
        if (name := " ".join(args[:words])) in commands:
            return run(commands[name], args[words:], f"{_PROGRAM} {name}")
    group = [name for name in commands if args and name.startswith(f"{args[0]} ")]
    if not args or args[-1] in ("-h", "--help") or (group and len(args) == 1):
        return _print_help([commands[name] for name in group or commands])
    given = " ".join(args[: 2 if group else 1])
    nearest = difflib.get_close_matches(given, commands, n=1, cutoff=0)[0]
    sys.exit(f"error: There is no command {given!r}. The nearest is {nearest!r}, and --help lists them all.")


def _print_help(commands: Sequence[type[Command]]) -> None:
    print(f"usage: {_PROGRAM} COMMAND [--help]\n\n{_PURPOSE}")
    for section in dict.fromkeys([*_SECTIONS, *(command.section for command in commands)]):
        listed = sorted((command.name, command.__doc__ or "") for command in commands if command.section == section)
        if listed:
            print(f"\n{section}:", *(f"  {name:<20}{doc.splitlines()[0]}" for name, doc in listed), sep="\n")


def run(command: type[Command], args: Sequence[str] | None = None, prog: str | None = None) -> None:
    """Parse one command's flags and carry it out. A user's mistake ends in one line and the exit status 1.

    Args:
        command: The command's class. It need not be in this package.
        args: Its flags, by default those of the process.
        prog: What --help calls the program.
    """
    options = tyro.cli(command, args=args, prog=prog)
    if isinstance(options, Experiment) and options.quick:
        required = [field.name for field in fields(command) if field.default is field.default_factory is MISSING]
        small = Experiment.quick_defaults | options.quick_defaults
        quick = command(**{name: getattr(options, name) for name in required} | small)
        options = tyro.cli(command, args=args, prog=prog, default=quick)
    try:
        _carry_out(options)
    except (ParascopeError, OSError) as error:
        from .viz.views import without_escapes

        sys.exit(f"error: {without_escapes(' '.join(str(error).splitlines()))}")  # it may quote a user's file
    except KeyboardInterrupt:
        print("Stopped. Finished files are kept.", file=sys.stderr)
        sys.exit(130)


def _carry_out(options: Command) -> None:
    with _loading_libraries():
        from . import processes
        from .hardware import reuse_freed_memory

        for module in (".commands._output", ".decoders.trained"):  # between them they import every heavy library
            importlib.import_module(module, __package__)

    reuse_freed_memory()
    with processes.together(getattr(options, "device", None)), ExitStack() as stack:
        if processes.rank():
            stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        options.execute()


@contextmanager
def _loading_libraries() -> Iterator[None]:
    """Keep the garbage collector off the libraries' objects, which it would search for seconds and in vain."""
    is_new_process = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if is_new_process:
            gc.freeze()
        gc.enable()
