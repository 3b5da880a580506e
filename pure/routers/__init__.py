"""The built-in routers. Each is a callable ``(logits, *, mask, bias, key) -> Routing``."""
