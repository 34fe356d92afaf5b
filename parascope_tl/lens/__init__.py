"""The model behind a `Scope`: hook points, interventions, sampling, documents and activations."""
