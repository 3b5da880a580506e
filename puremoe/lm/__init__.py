"""A byte-level Mixture-of-Experts transformer, written with the public API alone."""
