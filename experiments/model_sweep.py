"""Does the next paragraph decode better from a larger model? Run with --help for the options."""

from parascope_tl.cli import run
from parascope_tl.commands.model_sweep import ModelSweep

if __name__ == "__main__":
    run(ModelSweep)
