"""Refusing a ``DTensor``, which has no memory of its own for a kernel to read."""

import torch

from puremoe.pure import internals


def dtensor_problem(x: object) -> str | None:
    """What to tell the user if ``x`` is a DTensor, or a transform's wrapper of one."""
    if internals.transforms_active() and not torch.compiler.is_compiling():
        x = internals.unwrapped(x) if isinstance(x, torch.Tensor) else x
    if type(x).__name__ != "DTensor":  # By name, because its module is slow to import.
        return None
    return (
        "is a DTensor, but must be a plain tensor. Take its full_tensor(), or take the shards "
        "and specs from from_dtensor to shard_map(..., local=True)"
    )


def refuse_dtensor(who: str, name: str, x: object) -> None:
    if problem := dtensor_problem(x):
        raise TypeError(f"{who}: {name} {problem}")
