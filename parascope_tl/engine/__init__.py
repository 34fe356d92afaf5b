"""All that exists for speed or for a model class. Only `Scope` imports it."""
