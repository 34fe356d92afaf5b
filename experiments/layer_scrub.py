"""At which depth does a boundary's residual stream set the next topic? Run with --help for the options."""

from parascope_tl.cli import run
from parascope_tl.commands.layer_scrub import LayerScrub

if __name__ == "__main__":
    run(LayerScrub)
