"""Defaults of both the functions and the commands, kept apart so that --help does not load torch."""

DATE = "2026-01-01"
"""What a chat template prints as today, so that a seed gives the same prompts on any day."""
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MEDIUM_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BLEURT = "lucadiliello/BLEURT-20"
PASSAGES = "HuggingFaceFW/fineweb-edu"
TEST_SHARE, VALIDATION_SHARE = 0.08, 0.04
TRAIN_DOCUMENTS, TEST_DOCUMENTS, DOCUMENT_TOKENS = 2000, 160, 512
CHEATS, CHEAT_CURVE = (1, 5, 10), (1, 2, 3, 5, 10, 15, 20, 30, 50, 100)
ORACLE_PARAGRAPHS = 20_000
THINKING_TOKENS = 4096
