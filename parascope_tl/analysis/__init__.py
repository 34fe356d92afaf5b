"""Experiments as functions that return tables."""
