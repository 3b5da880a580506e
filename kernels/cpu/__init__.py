"""Kernels in C++, built at install and called through a plain C interface."""
