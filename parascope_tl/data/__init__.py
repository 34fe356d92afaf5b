"""Prompts, chat models, and the corpus with its activations."""
