"""Turning an elementwise function into the text that ``kernels.activations`` reads.

``recording`` notes what a function asks of torch, ``deriving`` has autograd add its derivatives,
and ``lowering`` rewrites all that in the few operations that the kernels know.
"""
