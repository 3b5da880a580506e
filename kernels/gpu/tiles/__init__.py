"""The Triton kernels behind the grouped matrix products."""
