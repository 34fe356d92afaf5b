"""Read what a language model is about to write from its activations."""

import lazy_loader

# The names in __init__.pyi load on first use, so that `parascope-tl --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
