"""puremoe inside other libraries. Importing this loads none of them."""

from puremoe.interop import transformers

__all__ = ["transformers"]
