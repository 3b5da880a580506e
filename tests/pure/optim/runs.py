"""The same steps taken by puremoe and by torch's unfused optimizers, on lists of leaves."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def clone(tree):
    return tree_map(lambda x: x.detach().clone(), tree)


def problem(shapes, device="cpu", steps=3, param=F32, grad=None):
    """Parameters, and gradients for each step."""

    def draw(dtype):
        return [torch.randn(shape, dtype=F64).to(device, dtype) for shape in shapes]

    return draw(param), [draw(grad or param) for _ in range(steps)]


def ours(optimizer, params, history, **options):
    params = clone(params)
    state = optimizer.init(params)
    for grads in history:
        params, state = optimizer.step(params, grads, state, **options)
    return params, state


def theirs(cls, params, history, *, max_norm=None, each=None, **options):
    """The result in at least float32, on the CPU. `each` holds options for each leaf."""
    leaves = [p.to("cpu", torch.promote_types(p.dtype, F32), copy=True) for p in params]
    groups = [{"params": [p], **(each[i] if each else {})} for i, p in enumerate(leaves)]
    optimizer = cls(groups, foreach=False, fused=False, **options)
    for grads in history:
        for p, g in zip(leaves, grads, strict=True):
            p.grad = g.to(p, copy=True)
        if max_norm:
            norm = sum(p.grad.double().square().sum() for p in leaves).sqrt()
            for p in leaves:
                p.grad *= min(1.0, max_norm / norm.item())
        optimizer.step()
    return leaves


def assert_near(actual, expected, rtol=1e-5, atol=1e-7):
    torch.testing.assert_close(
        actual, expected, rtol=rtol, atol=atol, check_device=False, check_dtype=False
    )


def assert_same(actual, expected):
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(expected), rtol=0, atol=0)
