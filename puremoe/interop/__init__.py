"""puremoe inside ``torch.nn``, ``torch.optim`` and transformers, which is loaded only on use."""

from puremoe.interop import nn, optim, serialization, transformers  # noqa: F401

__all__ = ["nn", "optim", "transformers"]
