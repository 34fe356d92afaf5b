"""Which design of Oracle ParaScope does best on validation documents? Run with --help for the options."""

from parascope_tl.cli import run
from parascope_tl.commands.oracle_search import OracleSearch

if __name__ == "__main__":
    run(OracleSearch)
