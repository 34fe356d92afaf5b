"""Scores of decoded text, and their statistics."""
