"""Default model names, kept apart so that the command line can show them without loading torch."""

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MEDIUM_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BLEURT = "lucadiliello/BLEURT-20"
PASSAGES = "HuggingFaceFW/fineweb-edu"
TEST_SHARE, VALIDATION_SHARE = 0.08, 0.04
