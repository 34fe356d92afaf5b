"""Probes from activations to embeddings."""
