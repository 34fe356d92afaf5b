"""How many true tokens is a decoder worth? Run with --help for the options."""

from parascope_tl.cli import run
from parascope_tl.commands.cheat_sweep import CheatSweep

if __name__ == "__main__":
    run(CheatSweep)
