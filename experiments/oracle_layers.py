"""Does an oracle that reads more layers answer better? Run with --help for the options."""

from parascope_tl.cli import run
from parascope_tl.commands.oracle_layers import OracleLayers

if __name__ == "__main__":
    run(OracleLayers)
