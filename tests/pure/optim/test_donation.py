"""What a step may write, and what it refuses before it writes anything."""

import re

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import puremoe as pm
from tests.pure.optim.runs import BF16, assert_near, assert_same, clone, problem

ADAM = pm.adamw(0.1, max_grad_norm=1.0)


def named(device):
    (a, b), ((ga, gb),) = problem([(3, 2), (3, 2)], device, 1)
    params = {"a": a, "layer": {"b": b}}
    return params, {"a": ga, "layer": {"b": gb}}, ADAM.init(params)


def test_a_step_changes_nothing_and_aliases_nothing(backend):
    params, (grads,) = problem([(5,), (3, 2)], backend, 1, BF16)
    inputs = (params, grads, ADAM.init(params))
    before = clone(inputs)
    params, state = pm.adamw(0.1).step(*inputs)
    ADAM.step(params, grads, state, donate=True)
    assert_same(inputs, before)


def test_donation_works_in_place_and_records_nothing(backend):
    params, (grads,) = problem([(5,), (3, 2)], backend, 1, BF16)
    expected, kept = ADAM.step(params, grads, ADAM.init(params)), clone(grads)
    params = [torch.nn.Parameter(p) for p in params]
    given = (params, ADAM.init(params))
    results = ADAM.step(params, [g.requires_grad_() for g in grads], given[1], donate=True)
    assert_same(given, expected)
    assert_same(grads, kept)
    assert all(x is y for x, y in zip(tree_leaves(results), tree_leaves(given), strict=True))
    assert all(x.grad_fn is None for x in tree_leaves(results))


def test_one_optimizer_serves_trees_in_turn():
    optimizer = pm.sgd(1.0)
    shapes = [lambda x: x, lambda x: [x], lambda x: {"a": x}, lambda x: {"b": [x]}, lambda x: x]
    for shape in shapes:
        p = torch.zeros(2)
        for _ in range(2):
            optimizer.step(shape(p), shape(torch.ones(2)), optimizer.init(shape(p)), donate=True)
        assert p.tolist() == [-2, -2]


def test_a_pending_backward_notices_donation(backend):
    p = torch.ones(3, device=backend, requires_grad=True)
    loss = p.square().sum()
    ADAM.step(p, torch.ones_like(p), ADAM.init(p), donate=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_donation_in_inference_mode(backend):
    with torch.inference_mode():
        p = torch.ones(3, device=backend)
        ADAM.step(p, p.clone(), ADAM.init(p), donate=True)
    assert_near(p, torch.full([3], 0.899))


@pytest.mark.transforms
def test_donation_is_ignored_under_a_transform():
    optimizer, p, g = pm.sgd(0.5, momentum=0.9), torch.ones(3), torch.ones(3)
    state = optimizer.init(p)

    def moved(g):
        return optimizer.step(p, g, state, donate=True)[0]

    assert_near(grad(lambda g: moved(g).sum())(g), -g / 2)
    assert_near(jvp(moved, (g,), (g,))[1], -g / 2)
    assert_near(vmap(lambda x: x * moved(g))(g), torch.full((3, 3), 0.5))
    with forward_ad.dual_level():
        assert_near(forward_ad.unpack_dual(moved(forward_ad.make_dual(g, g))).tangent, -g / 2)
        rate = forward_ad.make_dual(torch.tensor(0.5), torch.tensor(1.0))
        by_rate, _ = pm.sgd(rate, momentum=0.9).step(p, g, state, donate=True)
        assert_near(forward_ad.unpack_dual(by_rate).tangent, -g)
    assert_same((p, state), (torch.ones(3), optimizer.init(p)))


@pytest.mark.transforms
def test_a_compiled_step_donates(device):
    params, (grads,) = problem([(3, 2), (4,)], device, 1)
    params[0] = params[0].bfloat16()
    state = ADAM.init(params)
    expected = ADAM.step(params, pm.clip_by_global_norm(grads, 2.0)[0], state)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(params, grads, state):
        ADAM.step(params, pm.clip_by_global_norm(grads, 2.0)[0], state, donate=True)

    step(params, grads, state)
    assert_same((params, state), expected)


@pytest.mark.transforms
def test_a_traced_graph_holds_the_writes():
    optimizer, g = pm.sgd(0.5), torch.ones(2)
    graph = make_fx(lambda p: optimizer.step(p, g, optimizer.init(p), donate=True)[0])(g + 1)
    p = torch.zeros(2)
    graph(p)
    assert p.tolist() == [-0.5, -0.5]


def test_a_subclass_sees_the_writes():
    writes = []

    class Watched(torch.Tensor):
        def copy_(self, other):
            writes.append(other)
            return super().copy_(other)

    optimizer, p = pm.sgd(0.5), torch.ones(2).as_subclass(Watched)
    optimizer.step(p, torch.ones(2), optimizer.init(torch.ones(2)), donate=True)
    assert p.tolist() == [0.5, 0.5] and len(writes) == 1
    with pytest.raises(ValueError, match="share memory"):
        optimizer.step([p, p], [torch.ones(2)] * 2, optimizer.init([p, p]), donate=True)


def assert_refused(message, params, grads, state, *, optimizer=ADAM, donate=True):
    before = clone((params, state))
    with pytest.raises(ValueError, match=re.escape(message)):
        optimizer.step(params, grads, state, donate=donate)
    assert_same((params, state), before)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda g: {}, 'grads has nothing for params["layer"]["b"]'),
        (lambda g: {"b": g, "c": g}, 'params has nothing for grads["layer"]["c"]'),
        (lambda g: g, 'grads has nothing for params["layer"]["b"]'),
        (lambda g: {"b": None}, 'grads["layer"]["b"] is None, but must be a tensor'),
        (lambda g: {"b": ()}, 'grads["layer"]["b"] is (), but must be a tensor'),
        (lambda g: {"b": g.view(2, 3)}, '["b"] has shape [2, 3], but params["layer"]["b"] has'),
        (lambda g: {"b": g[0]}, 'grads["layer"]["b"] has shape [2], but'),
        (lambda g: {"b": g.to("meta")}, 'grads["layer"]["b"] is on meta, but params["layer"]'),
        (lambda g: {"b": g.int()}, 'grads["layer"]["b"] has dtype torch.int32'),
        (lambda g: {"b": g.to_sparse()}, 'grads["layer"]["b"] has layout torch.sparse_coo'),
    ],
)
def test_gradients_that_do_not_match(device, donate, spoil, message):
    params, grads, state = named(device)
    grads["layer"] = spoil(grads["layer"]["b"])
    assert_refused(message, params, grads, state, donate=donate)


@pytest.mark.gpu
def test_a_gradient_left_on_the_host(donate):
    params, grads, state = named("cuda")
    grads["layer"]["b"] = grads["layer"]["b"].cpu()
    assert_refused('grads["layer"]["b"] is on cpu', params, grads, state, donate=donate)


def test_state_that_does_not_match(device, donate):
    params, grads, state = named(device)
    short = {"a": state.nu["a"], "layer": {"b": state.nu["a"][:1].clone()}}
    for other, message in [
        (state._replace(nu=short), 'state.nu["layer"]["b"] has shape [1, 2]'),
        (state._replace(mu={"a": state.mu["a"]}), 'state.mu has nothing for params["layer"]["b"]'),
        (state._replace(residual=clone(params)), 'state.residual["a"] is not used'),
        (state._replace(count=state.count.float()), "state.count is tensor(0."),
        (pm.sgd(0.1).init(params), 'state.mu["a"] is (), but must be a tensor'),
        (pm.adam(0.1, state_dtype=BF16).init(params), 'state.mu["a"] has dtype torch.bfloat16'),
    ]:
        assert_refused(message, params, grads, other, donate=donate)
    with pytest.raises(TypeError, match="state is a dict; pass what init returned"):
        ADAM.step(params, grads, {}, donate=donate)


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x, x),
        lambda x: (x, x.detach()),
        lambda x: (x[:3], x[2:]),
        lambda x: (x, x[1]),
        lambda x: (x.T, x.T),
    ],
)
def test_donating_one_tensor_twice(device, views):
    params = list(views(torch.randn(4, 4, device=device)))
    grads, state = clone(params), ADAM.init(params)
    assert_refused("params[0] and params[1] share memory", params, grads, state)
    assert ADAM.step(params, grads, state)[1].count == 1


def test_donating_what_is_also_a_gradient_or_state(device):
    params, grads, state = named(device)
    aliased = grads | {"a": params["layer"]["b"]}
    assert_refused('params["layer"]["b"] and grads["a"] share memory', params, aliased, state)
    twice = state._replace(nu=state.mu)
    assert_refused("share memory", params, grads, twice)
    params["a"] = params["a"][:1].expand(3, 2)
    assert_refused('params["a"] is a broadcast view', params, grads, state)


@pytest.mark.parametrize("dim", [0, 1])
def test_neighbouring_views_and_shared_gradients_are_fine(device, dim):
    whole, g = torch.zeros(4, 4, device=device), torch.ones(4, device=device)
    optimizer, params = pm.sgd(1.0), list(whole.unbind(dim))
    optimizer.step(params, [g] * 4, optimizer.init(params), donate=True)
    assert (whole == -1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pm.adam(-1.0), "adam: lr is -1.0, but must be at least 0 and finite"),
        (lambda: pm.adam(None), "adam: lr is None, but must be a number or a scalar tensor"),
        (lambda: pm.adam({"a": "1e-3"}), """adam: lr["a"] is '1e-3'"""),
        (lambda: pm.adamw(torch.ones(2, 1)), "adamw: lr has shape [2, 1], but must be a scalar"),
        (lambda: pm.adamw(0.1, b2=1), "b2 is 1, but must be at least 0 and below 1"),
        (lambda: pm.adamw(0.1, eps=float("nan")), "eps is nan"),
        (lambda: pm.sgd(0.1, momentum=-0.1), "sgd: momentum is -0.1"),
        (lambda: pm.adam(0.1, state_dtype=torch.int8), "state_dtype is torch.int8"),
        (lambda: pm.adam(0.1).init({"n": torch.arange(2)}), 'params["n"] has dtype torch.int64'),
        (lambda: pm.adam({"a": 0.1}).step(*named("cpu")), 'lr has nothing for params["layer"]'),
        (
            lambda: pm.adam(lambda t: t[None, None]).step(*named("cpu")),
            "schedule's result has shape [1, 1]",
        ),
        (lambda: pm.adam(0.1, decay_mask=0.5).step(*named("cpu")), 'gives 0.5 for params["a"]'),
        (lambda: ADAM.step(*named("cpu"), loss_scale=0), "loss_scale is 0"),
        (lambda: ADAM.step(*named("cpu"), loss_scale=pm.init_loss_scale()), "loss_scale is Loss"),
        (lambda: ADAM.step(*named("cpu"), grad_norm=1.0), "grad_norm is 1.0"),
        (lambda: pm.clip_by_global_norm([1.0], 1.0), "grads[0] is 1.0, but must be a tensor"),
        (lambda: pm.clip_by_global_norm([], -1), "max_norm is -1"),
        (lambda: pm.cosine_schedule(1, total_steps=1, warmup_steps=2), "warmup_steps is 2"),
        (lambda: pm.update_loss_scale(pm.init_loss_scale(), torch.tensor(True)), "state.grad_norm"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        call()
