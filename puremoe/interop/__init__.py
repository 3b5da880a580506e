"""puremoe inside ``torch.nn``, ``torch.optim`` and transformers, which is loaded only on use."""

from puremoe.interop import nn, optim, transformers

__all__ = ["nn", "optim", "transformers"]
