"""Kernels for NVIDIA GPUs from Ampere on, compiled on first use."""
