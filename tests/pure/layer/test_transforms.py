"""The layer and its parts under every transform, on every backend."""

import functorch
import pytest
import torch
from torch.func import grad, vmap
from torch.utils._python_dispatch import TorchDispatchMode

import puremoe as pm
from tests import matrix, oracle
from tests.helpers import randn, random_params
from tests.matrix import check, each_transform, each_transform_compiled_alone

CONFIG = pm.MoEConfig(dim=5, hidden=3, num_experts=3, router=pm.TopK(2), expert_bias=True)


def layer(params, x):
    return pm.moe(params, x, CONFIG)[0]


def loop(params, x):
    return oracle.layer(params, x, 2)


@each_transform
@pytest.mark.covers("Layer: `moe`, with expert biases")
def test_layer(transform, backend):
    check(transform, layer, loop, random_params(CONFIG, backend), randn(4, 5, device=backend))


@each_transform
@pytest.mark.covers("Layer: `moe`, with its routing")
def test_plain_layer_and_its_routing(transform, device):
    check(transform, *plain(2, device))


@pytest.mark.transforms
@pytest.mark.parametrize("transform", ["vmap_of_grad", "second_order"])
def test_plain_layer_that_does_not_normalise(transform, device):
    check(transform, *plain(1, device))


def plain(k, device):
    """The layer that is one primitive. Every result that has a derivative is used."""
    config = pm.MoEConfig(5, 3, 3, pm.TopK(k))

    def fused(params, x):
        y, routing = pm.moe(params, x, config)
        return torch.cat([y, routing.logits, routing.probs, routing.weights], -1)

    def loop(params, x):
        logits = x @ params["router"]["weight"].T
        best = logits.softmax(-1).topk(k).values
        weights = best / best.sum(-1, keepdim=True) if k > 1 else best
        return torch.cat([oracle.layer(params, x, k), logits, logits.softmax(-1), weights], -1)

    return fused, loop, random_params(config, device), randn(4, 5, device=device)


@pytest.mark.transforms
@pytest.mark.parametrize("part", [slice(0, 5), slice(8, 11)], ids=["output", "routing"])
@pytest.mark.parametrize("leaf", ["weight", "up"])
def test_plain_layer_with_one_parameter_and_one_result(leaf, part, device):
    _, loop, params, x = plain(2, device)
    config, group = pm.MoEConfig(5, 3, 3, pm.TopK(2)), "router" if leaf == "weight" else "experts"

    def fused(params, x):
        y, routing = pm.moe(params, x, config)
        return routing.probs if part.start else y

    def of_one(f):
        return lambda p, x: f({**params, group: {**params[group], leaf: p}}, x) + p.sum()

    for transform in "grad_of_each", "vmap_of_grad", "second_order":
        check(
            transform, of_one(fused), of_one(lambda *a: loop(*a)[:, part]), params[group][leaf], x
        )


@each_transform_compiled_alone
@pytest.mark.covers("Layer: a mask and a capacity")
def test_masked_layer_that_drops(transform, device):
    config = pm.MoEConfig(4, 3, 3, pm.TopK(2), "gelu", capacity=2)
    mask = torch.tensor([[True, False, True], [True, True, True]], device=device)
    check(
        transform,
        lambda params, x: pm.moe(params, x, config, mask=mask)[0],
        lambda params, x: oracle.layer(params, x, 2, "gelu", mask=mask, slots=2),
        random_params(config, device),
        randn(2, 3, 4, device=device),
    )


@each_transform
@pytest.mark.covers("Layer: `plan`, `dispatch`, `grouped_matmul`, `combine`")
def test_layer_from_its_parts(transform, device):
    config = pm.MoEConfig(5, 3, 3, pm.TopK(2), torch.tanh)

    def parts(params, x):
        routing = config.router(x @ params["router"]["weight"].T)
        plan = pm.plan(routing, capacity=2)
        rows = pm.grouped_matmul(pm.dispatch(x, plan), params["experts"]["up"], plan.sizes)
        rows = pm.grouped_matmul(rows.tanh(), params["experts"]["down"], plan.sizes)
        return pm.combine(rows, plan, routing.weights)

    def loop(params, x):
        return oracle.layer(params, x, 2, torch.tanh, slots=2)

    check(transform, parts, loop, random_params(config, device), randn(4, 5, device=device))


@pytest.mark.transforms
@pytest.mark.parametrize("transform", ["vmap_nested_of_grad", "grad_of_vmap"])
def test_mapping_one_weight_and_not_the_other(transform, backend):
    params, x = random_params(CONFIG, backend), randn(4, 5, device=backend)

    def of_weights(f):
        return lambda up, down: f({**params, "experts": {**params["experts"], **up, **down}}, x)

    up, down = ({name: params["experts"][name]} for name in ("up", "down"))
    check(transform, of_weights(layer), of_weights(loop), up, down)


@pytest.mark.transforms
@pytest.mark.parametrize("frozen", ["up", "down", "up_bias"])
def test_second_order_with_a_frozen_parameter(frozen):
    params, x = random_params(CONFIG), randn(4, 5)
    constant = {frozen: params["experts"].pop(frozen)}

    def thawed(f):
        return lambda p, x: f({**p, "experts": p["experts"] | constant}, x)

    check("second_order", thawed(layer), thawed(loop), params, x)


@pytest.mark.transforms
@pytest.mark.slow
def test_inductor_with_changing_token_counts(device):
    params = random_params(CONFIG, device)
    gradient = matrix.compiled(grad(matrix.scalar(layer), (0, 1)), backend="inductor")
    for tokens in 4, 7, 9:
        x = randn(tokens, 5, device=device)
        expected = matrix.autograd(matrix.scalar(loop), params, x)
        torch.testing.assert_close(gradient(params, x), expected)


@pytest.mark.transforms
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_functorch():
    params, xs = random_params(CONFIG), randn(2, 4, 5)
    actual = functorch.vmap(functorch.grad(matrix.scalar(layer)), (None, 0))(params, xs)
    expected = [matrix.autograd(matrix.scalar(loop), params, x)[0] for x in xs]
    torch.testing.assert_close(actual, matrix.stack(expected))


@pytest.mark.transforms
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_autograds_vectorised_jacobian(strategy):
    params, x, jacobian = random_params(CONFIG), randn(2, 5), torch.autograd.functional.jacobian
    actual = jacobian(lambda x: layer(params, x), x, vectorize=True, strategy=strategy)
    torch.testing.assert_close(actual, jacobian(lambda x: loop(params, x), x))


@pytest.mark.transforms
def test_a_routing_passes_through_vmap_and_aux():
    params, xs = random_params(CONFIG), randn(2, 4, 5)

    def loss(x):
        y, routing = pm.moe(params, x, CONFIG)
        return y.sum(), routing

    _, routing = vmap(grad(loss, has_aux=True))(xs)
    torch.testing.assert_close(routing, pm.moe(params, xs, CONFIG)[1])


@pytest.mark.transforms
def test_a_sequence_that_skips_an_expert_gives_it_exactly_zero(backend):
    config = pm.MoEConfig(4, 3, 4, pm.TopK(2))
    params, xs = random_params(config, backend), randn(3, 5, 4, device=backend)
    params["router"]["weight"] = torch.eye(4).to(xs)
    xs[1, :, 3], xs[0, 0, 3] = -9, 9
    loss = matrix.scalar(lambda params, x: pm.moe(params, x, config)[0])
    each = vmap(grad(loss), (None, 0))(params, xs)
    torch.testing.assert_close(each, matrix.stack([grad(loss)(params, x) for x in xs]))
    assert all(g[0, 3].any() and not g[1, 3].any() for g in each["experts"].values())


class Calls(TorchDispatchMode):
    """Records the primitives that reach their kernels."""

    def __init__(self):
        super().__init__()
        self.names, self.pointers = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "puremoe":
            self.names.append(op.overloadpacket.__name__)
            self.pointers |= {x.data_ptr() for x in args if isinstance(x, torch.Tensor)}
        return op(*args, **kwargs or {})


@pytest.mark.transforms
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_gradient_is_one_fused_call_each_way_on_the_original_weights(depth):
    params, f = random_params(CONFIG), grad(matrix.scalar(layer))
    for _ in range(depth):
        f = vmap(f, (None, 0))
    with Calls() as calls:
        f(params, randn(*[3] * depth, 4, 5))
    assert calls.names == ["layer", "layer_backward"]
    assert {params["experts"][name].data_ptr() for name in ("up", "down")} <= calls.pointers


SECOND_ORDER = {
    "jvp": lambda f, p, u: torch.func.jvp(f, (p,), (u,)),
    "jacfwd": lambda f, p, u: vmap(lambda u: torch.func.jvp(f, (p,), (u,)))(matrix.stack([u, u])),
    "jvp of grad": lambda f, p, u: torch.func.jvp(grad(f), (p,), (u,)),
    "grad of jvp": lambda f, p, u: grad(lambda p: torch.func.jvp(f, (p,), (u,))[1])(p),
    "grad of grad": lambda f, p, u: grad(lambda p: matrix.dot(grad(f)(p), u))(p),
    "double backward": lambda f, p, u: matrix.autograd_hvp(f, (p,), (u,)),
}


@pytest.mark.transforms
@pytest.mark.parametrize("case", SECOND_ORDER)
def test_second_derivatives_stay_fused(case):
    both = random_params(CONFIG), randn(4, 5)
    with Calls() as calls:
        SECOND_ORDER[case](lambda both: matrix.scalar(layer)(*both), both, matrix.like(both, 1))
    assert "experts_tangent" in calls.names
    assert not {"dispatch", "grouped_matmul", "grouped_outer", "combine"} & {*calls.names}


@pytest.mark.transforms
@pytest.mark.parametrize("leaf", ["x", "weight", "up", "up_bias", "down", "down_bias"])
def test_second_order_along_one_leaf(leaf, backend):
    both = random_params(CONFIG, backend), randn(4, 5, device=backend)
    router, experts, x = both[0]["router"], both[0]["experts"], both[1]

    def gradients(f, value):
        leaves = {**router, **experts, "x": x, leaf: value}
        params = {
            "router": {"weight": leaves["weight"]},
            "experts": {k: leaves[k] for k in experts},
        }
        return f(params, leaves["x"])

    value = {**router, **experts, "x": x}[leaf]
    ours = grad(lambda *a: layer(*a).sum(), (0, 1))  # A constant cotangent has no tangent.
    actual = torch.func.jvp(lambda v: gradients(ours, v), (value,), (matrix.like(value, 1),))[1]
    u = matrix.tree_map(lambda x: matrix.like(x, 1) * (x is value), both)
    torch.testing.assert_close(actual, matrix.autograd_hvp(lambda *a: loop(*a).sum(), both, u))
