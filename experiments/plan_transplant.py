"""Do a boundary's activations cause the paragraph that follows? Run with --help for the options."""

from parascope_tl.cli import run
from parascope_tl.commands.plan_transplant import PlanTransplant

if __name__ == "__main__":
    run(PlanTransplant)
