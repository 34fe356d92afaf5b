"""Can a whole document's outline be read from the prompt's last token? Run with --help for the options."""

from parascope_tl.cli import run
from parascope_tl.commands.outline import Outline

if __name__ == "__main__":
    run(Outline)
