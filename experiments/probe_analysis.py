"""Which layers does the probe weigh, and do the methods and scores agree? Run with --help for the options."""

from parascope_tl.cli import run
from parascope_tl.commands.probe_analysis import ProbeAnalysis

if __name__ == "__main__":
    run(ProbeAnalysis)
