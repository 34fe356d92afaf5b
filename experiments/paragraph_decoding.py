"""From prompts to the ParaScope paper's results table, with controls. Run with --help for the options."""

from parascope_tl.cli import run
from parascope_tl.commands.paragraph_decoding import ParagraphDecoding

if __name__ == "__main__":
    run(ParagraphDecoding)
