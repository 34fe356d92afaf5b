"""Language models that are taught, through a LoRA adapter, to read injected vectors."""
