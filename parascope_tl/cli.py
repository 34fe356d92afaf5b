"""The `parascope-tl` command, and the entry point of the experiment scripts."""

import difflib
import gc
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout

import tyro

from .commands.options import COMMANDS, Command, Experiment
from .errors import ParascopeError

_PROGRAM = "parascope-tl"
_PURPOSE = "Read what a language model is about to write from its activations."


def main(args: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if args is None else args)
    for words in (1, 2):
        if (name := " ".join(args[:words])) in COMMANDS:
            return run(COMMANDS[name], args[words:], f"{_PROGRAM} {name}")
    group = [name for name in COMMANDS if args and name.startswith(f"{args[0]} ")]
    if not args or args[-1] in ("-h", "--help") or (group and len(args) == 1):
        print(f"usage: {_PROGRAM} COMMAND [--help]\n\n{_PURPOSE}\n")
        print("\n".join(f"  {name:<20}{COMMANDS[name].__doc__}" for name in group or COMMANDS))
        return None
    given = " ".join(args[: 2 if group else 1])
    nearest = difflib.get_close_matches(given, COMMANDS, n=1, cutoff=0)[0]
    sys.exit(f"error: There is no command {given!r}. The nearest is {nearest!r}, and --help lists them all.")


def run(command: type[Command], args: Sequence[str] | None = None, prog: str | None = None) -> None:
    """Parse one command's flags and carry it out. A user's mistake ends in one message."""
    options = tyro.cli(command, args=args, prog=prog)
    if isinstance(options, Experiment) and options.quick:
        options = tyro.cli(command, args=args, prog=prog, default=command(**options.quick_defaults))
    try:
        _require_not_negative(options)
        _carry_out(options)
    except (ParascopeError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. Finished files are kept.", file=sys.stderr)
        sys.exit(130)


def _require_not_negative(options: Command) -> None:
    for name in ("seed", "temperature"):
        if not (value := getattr(options, name, 0)) >= 0:
            raise ParascopeError(f"--{name} must be 0 or more, not {value}.")


def _carry_out(options: Command) -> None:
    with _loading_libraries():
        from . import processes
        from .hardware import reuse_freed_memory

        command = importlib.import_module(f"parascope_tl.commands.{options.module}")

    reuse_freed_memory()
    with processes.together(getattr(options, "device", None)), ExitStack() as stack:
        if processes.rank():
            stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        command.run(options)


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
