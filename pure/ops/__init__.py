"""The primitives, each with its rules for differentiation and ``vmap``."""
