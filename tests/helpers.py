import torch
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from tests import matrix


def random_params(config, device="cpu", dtype=torch.float64):
    """Parameters whose biases are not zero."""
    params = pm.init_moe(pm.key(1), config, dtype=torch.float64)
    return tree_map(
        lambda p: (p if p.any() else 0.3 * torch.randn_like(p)).to(device, dtype), params
    )


def randn(*shape, device="cpu", dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64).to(device, dtype)


def sliced(x):
    spread = x.new_full((*x.shape[:-2], 2 * x.shape[-2], x.shape[-1] + 3), torch.nan)
    return spread[..., ::2, 1:-2].copy_(x)


LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": sliced,
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "broadcast": lambda x: x[:1].expand(x.shape),
}


def output_and_gradients(f, *args, of=None):
    """`f(*args)`, then the gradient of each leaf for the cotangent `of`."""
    args = tree_map(lambda x: x.detach().requires_grad_(), args)
    out = f(*args)
    cotangent = matrix.like(out, 0) if of is None else of.to(out)
    leaves = tree_leaves(args)
    if not out.requires_grad:
        return [out, *map(torch.zeros_like, leaves)]
    return [out, *torch.autograd.grad(out, leaves, cotangent, materialize_grads=True)]


def exact(tree):
    return tree_map(lambda x: x.detach().to("cpu", torch.float64), tree)


def relative_errors(actual, expected):
    pairs = zip(exact(actual), exact(expected), strict=True)
    errors = [(a - e).norm() / e.norm().clamp(min=1e-30) for a, e in pairs]
    return [float(error.nan_to_num(torch.inf)) for error in errors]  # max() would skip NaN.


def poison_memory(device):
    """Leave NaN in the blocks that the allocator will hand out next."""
    blocks = [torch.full((2**n,), torch.nan, device=device) for n in range(4, 19) for _ in range(6)]
    del blocks
