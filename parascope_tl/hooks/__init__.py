"""Hook points, interventions, captured activations and a model's identity."""
