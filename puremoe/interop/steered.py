"""Where a pickle of a loaded block's config looks for its router."""

from puremoe.pure.routers.steered import Steered

__all__ = ["Steered"]
