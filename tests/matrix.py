"""The transform matrix. Every differentiable operation joins it, beside an independent oracle:

    @each_transform
    @pytest.mark.covers("Its row in docs/composition.md")
    def test_under_transforms(transform):
        check(transform, f, oracle, a, b)

`f(a, b)` and `oracle(a, b)` map two pytrees of float64 tensors to one tensor. The oracle only has
to work under plain autograd: what each transform should give is worked out from loops and
`torch.autograd.grad`, so nothing is shared with the code under test.
"""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

BOTH = (0, 1)
TRANSFORMS = {}


def check(transform, f, oracle, a, b, *, tolerance=1e-9):
    actual, expected = TRANSFORMS[transform](f, oracle, a, b)
    assert any(x.abs().sum() > 0 for x in tree_leaves(expected)), "this case shows nothing"
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def each_transform(test):
    return pytest.mark.transforms(pytest.mark.parametrize("transform", TRANSFORMS)(test))


def unnested():
    return [name for name in TRANSFORMS if not name.startswith("compile_")]


def each_transform_compiled_alone(test):
    """For what is made of primitives whose own tests compile them within other transforms."""
    return pytest.mark.transforms(pytest.mark.parametrize("transform", unnested())(test))


def case(run):
    TRANSFORMS[run.__name__.removeprefix("_")] = run
    return run


def like(tree, seed):
    """Random directions, the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    return tree_map(lambda x: torch.randn(x.shape, generator=generator).to(x), tree)


def variants(tree, n):
    """`n` trees near `tree`. Scaling keeps each entry's sign, and so its domain."""
    return [tree_map(lambda x, d: x * (0.4 * d).exp(), tree, like(tree, i)) for i in range(n)]


def stack(trees, dim=0):
    return tree_map(lambda *xs: torch.stack(xs, dim), *trees)


def curved(f):
    """`f` with curvature, so that every cotangent depends on the inputs too."""
    return lambda *args: (f(*args) + 0.3).sin()


def scalar(f):
    return lambda *args: curved(f)(*args).sum()


def dot(a, b):
    return sum(tree_leaves(tree_map(lambda x, y: (x * y).sum(), a, b)))


def tracked(tree):
    return tree_map(lambda x: x if x.requires_grad else x.detach().requires_grad_(), tree)


def autograd(loss, *args):
    """The gradient by plain autograd, itself differentiable."""
    args = tracked(args)
    leaves, structure = tree_flatten(args)
    out = loss(*args) + sum(0 * x.sum() for x in leaves)
    return structure.unflatten(torch.autograd.grad(out, leaves, create_graph=True))


def autograd_hvp(loss, args, direction):
    return autograd(lambda *args: dot(autograd(loss, *args), direction), *args)


def autograd_jvp(f, args, direction):
    cotangent = torch.zeros_like(f(*args))
    return autograd(
        lambda u: dot(autograd(lambda *xs: dot(f(*xs), u), *args), direction), cotangent
    )[0]


def on_a_plane(f, a, b):
    """`f` of two coordinates, which keeps Jacobians and Hessians small; and their origin."""
    u, v = like((a, b), 11), like((a, b), 12)

    def restricted(t):
        return f(*tree_map(lambda x, du, dv: x + t[0] * du + t[1] * dv, (a, b), u, v))

    return restricted, tree_leaves(a)[0].new_zeros(2)


def compiled(f, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, backend=backend)


def dual_tangent(f, x, direction):
    """What `jvp` gives second, by a `dual_level`."""
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, direction))).tangent


def through_backward(loss, a, b):
    args = tracked((a, b))
    loss(*args).backward()
    return tree_map(lambda x: torch.zeros_like(x) if x.grad is None else x.grad, args)


@case
def _value(f, oracle, a, b):
    """The plain call, also in inference mode."""
    with torch.inference_mode():
        inferred = f(a, b)
    return (f(a, b), inferred), (oracle(a, b),) * 2


@case
def _backward(f, oracle, a, b):
    """`.backward()`."""
    return through_backward(scalar(f), a, b), autograd(scalar(oracle), a, b)


@case
def _double_backward(f, oracle, a, b):
    """`torch.autograd.grad` of its own result."""
    return [autograd_hvp(scalar(g), (a, b), like((a, b), 1)) for g in (f, oracle)]


@case
def _checkpoint(f, oracle, a, b):
    """`.backward()` through `torch.utils.checkpoint`."""
    loss = scalar(lambda a, b: checkpoint(f, a, b, use_reentrant=False))
    return through_backward(loss, a, b), autograd(scalar(oracle), a, b)


@case
def _duals(f, oracle, a, b):
    """`torch.autograd.forward_ad`."""
    direction = like((a, b), 1)
    with forward_ad.dual_level():
        out = f(*tree_map(forward_ad.make_dual, (a, b), direction))
        tangent = forward_ad.unpack_dual(out).tangent
    return tangent, autograd_jvp(oracle, (a, b), direction)


@case
def _grad(f, oracle, a, b):
    """`grad`, of both arguments."""
    return grad(scalar(f), BOTH)(a, b), autograd(scalar(oracle), a, b)


@case
def _grad_of_each(f, oracle, a, b):
    """`grad`, of one argument at a time."""
    return tuple(grad(scalar(f), i)(a, b) for i in BOTH), autograd(scalar(oracle), a, b)


@case
def _vjp(f, oracle, a, b):
    """`vjp`."""
    out, pullback = vjp(f, a, b)
    cotangent = like(out, 1)
    return pullback(cotangent), autograd(lambda *xs: dot(oracle(*xs), cotangent), a, b)


@case
def _jvp(f, oracle, a, b):
    """`jvp`."""
    direction = like((a, b), 1)
    return jvp(f, (a, b), direction), (oracle(a, b), autograd_jvp(oracle, (a, b), direction))


@case
def _jacrev(f, oracle, a, b):
    """`jacrev`."""
    weights = variants(like(oracle(a, b), 1), 3)
    actual = jacrev(lambda *xs: (f(*xs) * stack(weights)).reshape(3, -1).sum(1), BOTH)(a, b)
    rows = [autograd(lambda *xs, w=w: dot(oracle(*xs), w), a, b) for w in weights]
    return actual, stack(rows)


@case
def _jacfwd(f, oracle, a, b):
    """`jacfwd`."""
    (g, origin), (truth, _) = on_a_plane(f, a, b), on_a_plane(oracle, a, b)
    columns = [autograd_jvp(truth, (origin,), (e,)) for e in torch.eye(2).to(origin)]
    return jacfwd(g)(origin), stack(columns, -1)


@case
def _hessian(f, oracle, a, b):
    """`hessian`, and `jacrev(jacrev(f))`."""
    (g, origin), (truth, _) = on_a_plane(scalar(f), a, b), on_a_plane(scalar(oracle), a, b)
    expected = torch.autograd.functional.hessian(truth, origin)
    return (hessian(g)(origin), jacrev(jacrev(g))(origin)), (expected, expected)


@case
def _jvp_of_jvp(f, oracle, a, b):
    """`jvp` of `jvp`."""
    u, v = like((a, b), 1), like((a, b), 2)
    actual = jvp(lambda *xs: jvp(curved(f), xs, u)[1], (a, b), v)[1]

    def weighted(w):  # Entry by entry, since their sum may cancel to little but rounding.
        return dot(autograd_hvp(lambda *xs: dot(curved(oracle)(*xs), w), (a, b), u), v)

    return actual, autograd(weighted, torch.zeros_like(oracle(a, b)))[0]


@case
def _second_order(f, oracle, a, b):
    """`jvp` of `grad`, `grad` of `jvp`, and `grad` of `grad`."""
    u, loss = like((a, b), 1), scalar(f)
    actual = (
        jvp(grad(loss, BOTH), (a, b), u)[1],
        grad(lambda *xs: jvp(loss, xs, u)[1], BOTH)(a, b),
        grad(lambda *xs: dot(grad(loss, BOTH)(*xs), u), BOTH)(a, b),
    )
    return actual, (autograd_hvp(scalar(oracle), (a, b), u),) * 3


@case
def _third_order(f, oracle, a, b):
    """`grad` of `grad` of `grad`."""
    u, v = like((a, b), 1), like((a, b), 2)
    curvature = grad(lambda *xs: dot(grad(scalar(f), BOTH)(*xs), u), BOTH)
    actual = grad(lambda *xs: dot(curvature(*xs), v), BOTH)(a, b)
    return actual, autograd(lambda *xs: dot(autograd_hvp(scalar(oracle), xs, u), v), a, b)


def mapped(f, oracle, a, b):
    """Over `a`, over `b` (along its last axis), and over both."""
    each_a, each_b = variants(a, 3), variants(b, 3)
    actual = (
        vmap(f, (0, None))(stack(each_a), b),
        vmap(f, (None, -1))(a, stack(each_b, -1)),
        vmap(f)(stack(each_a), stack(each_b)),
    )
    expected = (
        stack([oracle(x, b) for x in each_a]),
        stack([oracle(a, y) for y in each_b]),
        stack([oracle(x, y) for x, y in zip(each_a, each_b, strict=True)]),
    )
    return actual, expected


def nested(f, oracle, a, b):
    """Every `a` with every `b`, in both orders."""
    each_a, each_b = variants(a, 2), variants(b, 3)
    a_outside = vmap(vmap(f, (None, 0)), (0, None))(stack(each_a), stack(each_b))
    b_outside = vmap(vmap(f, (0, None)), (None, 0))(stack(each_a), stack(each_b))
    # Not by `out_dims`, which torch 2.11 gets wrong for an output that does not depend on `b`.
    b_outside = tree_map(lambda x: x.transpose(0, 1), b_outside)
    expected = stack([stack([oracle(x, y) for y in each_b]) for x in each_a])
    return (a_outside, b_outside), (expected, expected)


def gradients(f, oracle):
    return grad(scalar(f), BOTH), lambda a, b: autograd(scalar(oracle), a, b)


@case
def _vmap(f, oracle, a, b):
    """`vmap` over either argument, and over both."""
    return mapped(f, oracle, a, b)


@case
def _vmap_nested(f, oracle, a, b):
    """`vmap` of `vmap`, in both orders."""
    return nested(f, oracle, a, b)


@case
def _vmap_of_grad(f, oracle, a, b):
    """`vmap(grad(f))`: per-example gradients, and ensembles."""
    return mapped(*gradients(f, oracle), a, b)


@case
def _vmap_nested_of_grad(f, oracle, a, b):
    """Per-example gradients of an ensemble."""
    return nested(*gradients(f, oracle), a, b)


@case
def _grad_of_vmap(f, oracle, a, b):
    """`grad` of nested `vmap`s."""
    each_a, each_b = stack(variants(a, 2)), stack(variants(b, 3))

    def looped(each_a, each_b):
        pairs = [(i, j) for i in range(2) for j in range(3)]
        return stack([oracle(pick(each_a, i), pick(each_b, j)) for i, j in pairs])

    a_outside, b_outside = vmap(vmap(f, (None, 0)), (0, None)), vmap(vmap(f, (0, None)), (None, 0))
    actual = tuple(grad(scalar(g), BOTH)(each_a, each_b) for g in (a_outside, b_outside))
    return actual, (autograd(scalar(looped), each_a, each_b),) * 2


@case
def _grad_of_vmap_of_grad(f, oracle, a, b):
    """`grad` through per-example gradients."""
    each_b, u = stack(variants(b, 3)), stack(variants(like((a, b), 1), 3))
    per_example, truth = gradients(f, oracle)
    actual = grad(lambda a, bs: dot(vmap(per_example, (None, 0))(a, bs), u), BOTH)(a, each_b)
    return actual, autograd(
        lambda a, bs: dot(stack([truth(a, pick(bs, i)) for i in range(3)]), u), a, each_b
    )


def pick(tree, i):
    return tree_map(lambda x: x[i], tree)


@case
def _compile(f, oracle, a, b):
    """`torch.compile(fullgraph=True)` with the `aot_eager` backend, then `.backward()`."""
    g = compiled(lambda a, b: f(a, b))
    return through_backward(scalar(g), a, b), autograd(scalar(oracle), a, b)


@case
def _compile_vmap_of_grad(f, oracle, a, b):
    """Per-example gradients, compiled in the same way."""
    per_example, truth = gradients(f, oracle)
    each_b = variants(b, 3)
    actual = compiled(vmap(per_example, (None, 0)))(a, stack(each_b))
    return actual, stack([truth(a, y) for y in each_b])


@case
def _compile_jvp_of_grad(f, oracle, a, b):
    """A Hessian-vector product, compiled in the same way."""
    u = like((a, b), 1)
    actual = compiled(lambda a, b: jvp(grad(scalar(f), BOTH), (a, b), u)[1])(a, b)
    return actual, autograd_hvp(scalar(oracle), (a, b), u)
