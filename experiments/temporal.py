"""When does the next paragraph's topic appear in the residual stream? Run with --help for the options."""

from parascope_tl.cli import run
from parascope_tl.commands.temporal import Temporal

if __name__ == "__main__":
    run(Temporal)
