"""The `parascope-tl` command, and the entry point of the experiment scripts."""

import importlib
import sys
from collections.abc import Sequence

import tyro

from .commands.options import COMMANDS, Command, Experiment
from .errors import ParascopeError


def main(args: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if args is None else args)
    if args and args[0] in COMMANDS:
        run(COMMANDS[args[0]], args[1:], f"parascope-tl {args[0]}")
    else:  # prints the help or the error, and exits
        description = "Read what a language model is about to write from its activations."
        tyro.extras.subcommand_cli_from_dict({**COMMANDS}, args=args, prog="parascope-tl", description=description)


def run(command: type[Command], args: Sequence[str] | None = None, prog: str | None = None) -> None:
    """Parse one command's flags and carry it out. A user's mistake ends in one message."""
    options = tyro.cli(command, args=args, prog=prog)
    if isinstance(options, Experiment) and options.quick:
        options = tyro.cli(command, args=args, prog=prog, default=command(**options.quick_defaults))
    try:
        importlib.import_module(f"parascope_tl.commands.{command.module}").run(options)
    except (ParascopeError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. Finished files are kept.", file=sys.stderr)
        sys.exit(130)
