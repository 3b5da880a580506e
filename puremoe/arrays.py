"""Pytrees of NumPy arrays, to and from pytrees of tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from puremoe.pure import keys, tree
from puremoe.pure.tree import Tree

_NUMPY_FLOATS = torch.float16, torch.float32, torch.float64


def to_numpy(values: Tree) -> Tree:
    """The same tree with a NumPy array for each tensor. Other leaves pass through.

    The arrays are copies, so a later donated step leaves them alone. Floats that NumPy lacks, such
    as bfloat16, become float32, which holds them exactly.

    >>> to_numpy({"w": torch.ones(2, dtype=torch.bfloat16), "step": 3})
    {'w': array([1., 1.], dtype=float32), 'step': 3}
    """

    def convert(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        lacking = x.is_floating_point() and x.dtype not in _NUMPY_FLOATS
        return x.detach().to("cpu", torch.float32 if lacking else x.dtype, copy=True).numpy()

    return _each_leaf("to_numpy", convert, values)


def from_numpy(
    values: Tree, *, dtype: torch.dtype | None = None, device: keys.Device = None
) -> Tree:
    """The same tree with a tensor for each array, as a copy. Other leaves pass through.

    Args:
        values: A pytree of NumPy arrays and scalars, or of anything that has ``__array__``. What
            ``np.load`` gives for an ``.npz`` file counts as a dict.
        dtype: For the floating-point leaves. By default each keeps its own, bfloat16 included.
        device: By default, torch's default device.

    >>> import numpy as np
    >>> from_numpy({"w": np.ones(2), "ids": np.arange(2)}, dtype=torch.float32)
    {'w': tensor([1., 1.]), 'ids': tensor([0, 1])}
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"from_numpy: dtype is {dtype!r}; use one of torch's, as in torch.float32")

    def convert(x: Any) -> Any:
        if isinstance(x, np.lib.npyio.NpzFile):
            return from_numpy(dict(x), dtype=dtype, device=device)
        if not hasattr(x, "__array__"):
            return x
        tensor = x.clone() if isinstance(x, Tensor) else as_tensor(x)
        kind = dtype if tensor.is_floating_point() else None
        return tensor.to(torch.get_default_device() if device is None else device, kind)

    return _each_leaf("from_numpy", convert, values)


def as_tensor(values: Any) -> Tensor:
    """A copy of an array, on the CPU."""
    if np.ma.isMaskedArray(values):
        raise TypeError("a MaskedArray would lose its mask; use its filled(...)")
    array = np.asarray(values)
    if array.dtype.name == "bfloat16":  # From ml_dtypes, which JAX uses and torch does not know.
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    # torch takes neither negative strides nor another machine's byte order.
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def _each_leaf(who: str, convert: Callable[[Any], Any], values: Tree) -> Tree:
    leaves, structure = tree.flatten(values)
    converted: dict[int, Any] = {}
    results = []
    for i, leaf in enumerate(leaves):
        # What cannot be written to, such as JAX's arrays, may occur twice without being tied.
        may_be_tied = isinstance(leaf, (Tensor, np.ndarray))
        try:
            if not (may_be_tied and id(leaf) in converted):
                converted[id(leaf)] = convert(leaf)
        except (TypeError, RuntimeError) as error:
            name = tree.paths(values, "values")[i]
            raise TypeError(f"{who}: {name} cannot be converted: {error}") from None
        results.append(converted[id(leaf)])
    return tree.unflatten(structure, results)
