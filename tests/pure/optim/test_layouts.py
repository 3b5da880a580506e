"""Sizes, strides and trees."""

import random
from dataclasses import dataclass

import pytest
import torch
from torch.optim import AdamW
from torch.utils._pytree import register_dataclass, tree_leaves, tree_map

import puremoe as pm
from tests.pure.optim.runs import BF16, F16, F32, F64, assert_near, ours, problem, theirs


def first_step(sizes, device, dtype=F32, state_dtype=None, **options):
    params = [torch.zeros(size, dtype=dtype, device=device) for size in sizes]
    optimizer = pm.adam(0.1, state_dtype=state_dtype)
    return ours(optimizer, params, [[p + 1 for p in params]], **options)[0]


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
@pytest.mark.parametrize("narrow", [False, True])
def test_every_element_moves(backend, donate, dtype, narrow):
    sizes = [1, 7, 17, 1023, 1024, 1025, 4095, 4096, 4097, 2**16 + 33]
    moved = first_step(sizes, backend, dtype, dtype if narrow else None, donate=donate)
    assert_near(moved, [torch.full([size], -0.1) for size in sizes], 2e-3, 0)


def test_an_empty_leaf_at_each_position(device):
    params = [torch.zeros(3, device=device) for _ in range(99)]
    grads, empty = [p + 1 for p in params], torch.zeros(0, 2, device=device)
    optimizer = pm.adam(0.1)
    state = optimizer.init([empty, *params])
    for i in range(100):
        slots = [[*slot[1 : i + 1], slot[0], *slot[i + 1 :]] for slot in (state.mu, state.nu)]
        trees = [[*leaves[:i], empty, *leaves[i:]] for leaves in (params, grads)]
        optimizer.step(*trees, state._replace(mu=slots[0], nu=slots[1]), donate=True)
        assert_near(torch.stack(params), torch.full((99, 3), -0.1 * (i + 1)), 3e-5)


@pytest.mark.parametrize("params", [{}, None, [()], {"a": torch.zeros(0)}], ids=str)
def test_trees_with_nothing_in_them(backend, donate, params):
    params = {"a": params["a"].to(backend)} if isinstance(params, dict) and params else params
    optimizer = pm.adamw(0.1, max_grad_norm=1.0)
    new, state = optimizer.step(params, params, optimizer.init(params), donate=donate)
    assert str(new) == str(params) and state.count == 1 and state.grad_norm == 0


def laid_out(x, choose):
    """`x` transposed, with gaps, off alignment or as it is, in a buffer that is otherwise NaN."""
    buffer = x.new_full([2 * x.numel() + 8], torch.nan)
    kind, start = choose.randrange(4), choose.randrange(4)
    view = buffer[start :: 2 if kind == 0 else 1][: x.numel()]
    return (view.view(x.shape[::-1]).T if kind == 1 else view.view(x.shape)).copy_(x)


@pytest.mark.parametrize("seed", range(8))
def test_any_strides_and_alignment(backend, donate, seed):
    choose = random.Random(seed)
    shapes = [(choose.randint(1, 90), choose.randint(1, 90)) for _ in range(1 + seed % 3)]
    params, history = problem(shapes, backend, 2, choose.choice([F32, BF16]))
    history[1][0] = history[1][0][:1].expand(shapes[0])
    expected = theirs(AdamW, params, history, lr=0.1, eps=0.1, max_norm=1.0)
    history[0] = [laid_out(g, choose) for g in history[0]]

    optimizer = pm.adamw(0.1, eps=0.1, max_grad_norm=1.0)
    views = params, state = tree_map(
        lambda x: laid_out(x, choose) if x.ndim else x, (params, optimizer.init(params))
    )
    for grads in history:
        params, state = optimizer.step(params, grads, state, donate=donate)
    residuals = state.residual or [0] * len(params)
    assert_near([p + r for p, r in zip(params, residuals, strict=True)], expected)
    for view in (x for x in tree_leaves(views) if x.ndim):
        assert view._base.isnan().sum() == view._base.numel() - view.numel()


def test_gradients_whose_memory_is_not_their_values(backend, donate):
    p = torch.ones(1, device=backend)
    negated = torch.complex(p, p).conj().imag
    (symbolic,) = torch.autograd.grad(p.requires_grad_().sgn().sum(), p)
    assert negated.is_neg() and negated.is_contiguous() and symbolic._is_zerotensor()
    assert_near(ours(pm.sgd(0.5), p, [negated], donate=donate)[0], torch.tensor([1.5]))
    assert_near(ours(pm.sgd(0.5), p, [symbolic], donate=donate)[0], torch.tensor([1.0]))


@dataclass
class Layer:
    weight: torch.Tensor
    extras: dict


register_dataclass(Layer)


def test_leaves_are_matched_by_name(donate):
    params = Layer(torch.zeros(2), {"b": torch.zeros(2), "a": torch.zeros(2), "none": None})
    grads = Layer(torch.ones(2), {"none": None, "a": 2 * torch.ones(2), "b": 3 * torch.ones(2)})
    optimizer = pm.sgd(1.0, momentum=0.5)
    new, state = optimizer.step(params, grads, optimizer.init(params), donate=donate)
    assert list(new.extras) == ["b", "a", "none"] and isinstance(state.mu, Layer)
    assert [x[0] for x in (new.weight, new.extras["a"], new.extras["b"])] == [-1, -2, -3]


def test_meta_tensors_give_shapes(donate):
    moved = first_step([3, 5], "meta", BF16, donate=donate)
    assert [(p.shape, p.is_meta) for p in moved] == [((3,), True), ((5,), True)]
