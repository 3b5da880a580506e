"""A moving average of the parameters."""

from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, is_differentiable, wide, widest
from puremoe.pure import tree
from puremoe.pure.checks import Checker
from puremoe.pure.optim.recipe import difference, owners, scalar_problem
from puremoe.pure.optim.rules import Scalar
from puremoe.pure.sharding.mesh import frames
from puremoe.pure.sharding.process import mesh_of_shards
from puremoe.pure.sharding.specs import known_spec, remember_spec
from puremoe.pure.tree import Tree
from puremoe.pure.weights import fixed_leaves

_check = Checker("ema")


def ema(average: Tree, params: Tree, decay: Scalar | Tree) -> Tree:
    """``decay * average + (1 - decay) * params``, in at least float32.

    In 16 bits each step's share would be rounded away, so a 16-bit average comes back wider.
    ``ema(params, params, 0)`` is a first average in its final dtypes. Integers, packed weights and
    adapters' bases are those of ``params``.

    Args:
        decay: From 0 to 1; or a tree of such, like ``params`` or its top levels.

    >>> ema(torch.zeros(2), torch.ones(2), 0.75)
    tensor([0.2500, 0.2500])
    """
    leaves, structure = tree.flatten(params)
    try:
        averages = tree.flatten_up_to(structure, average)
    except ValueError:
        raise _check.fail(difference(average, "average", params)) from None
    if mesh := mesh_of_shards("ema", leaves, averages):
        return mesh.run(lambda: ema(average, params, decay), None)
    decays, its = tree.flatten(decay)
    for i, x in enumerate(decays):
        if problem := scalar_problem(x) or (not isinstance(x, Tensor) and x > 1 and "is over 1"):
            raise _check.fail(f"{tree.paths(decay, 'decay')[i]} {problem}")
    shares = [1 - (cast(x, widest(x.device)) if isinstance(x, Tensor) else x) for x in decays]
    fixed = fixed_leaves(params)
    above = owners("ema", "decay", decay, its, params, structure)

    def one(i: int, old: Any, p: Any, share: Scalar) -> Tensor:
        is_alike = isinstance(p, Tensor) and isinstance(old, Tensor)
        if not (is_alike and old.shape == p.shape and old.device == p.device):
            names = tree.paths(params, "params")[i], tree.paths(params, "average")[i]
            _check.tensor(names[0], p)
            _check.tensor(names[1], old, p.shape)
            _check.same_device(names[1], old, names[0], p)
        if fixed[i]:
            return p
        if not is_differentiable(p):
            return p.clone()
        dtype = torch.promote_types(torch.promote_types(old.dtype, p.dtype), wide())
        old, p = cast(old, dtype), cast(p, dtype)
        # Masks hold infinities, whose difference is NaN.
        is_same = (old == p) & old.isinf()
        share = share.to(p.device, dtype) if isinstance(share, Tensor) else share
        return old + share * (p - old).masked_fill(is_same, 0)

    rows = zip(range(len(leaves)), averages, leaves, [shares[i] for i in above], strict=True)
    results = [one(*row) for row in rows]
    for y, p in zip(results, leaves, strict=True) if frames() else ():
        remember_spec(y, known_spec(p))
    return tree.unflatten(structure, results)
