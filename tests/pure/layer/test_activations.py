"""Your own activation runs fused with torch's derivatives, or else unfused and says why."""

import warnings

import pytest
import torch
from torch.func import grad, vmap
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import puremoe as pm
from puremoe.kernels.activations import parse
from puremoe.pure.activations import fusing
from tests import matrix, oracle
from tests.helpers import output_and_gradients, randn, random_params
from tests.pure.layer.test_transforms import Calls


def clamped(gate, up):
    gate = gate.clamp(max=0.7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-0.5, 0.5) + 1)


def in_place(x):
    y = x * 2
    view = y[:]
    y.clamp_(min=-1).mul_(x)
    return F.relu(view, inplace=True)


class TwoParts(pm.Gated):
    """It takes the whole row, as transformers' gates do."""

    def __call__(self, pre):
        return self.f(pre)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, g: -g)


def without_grad(x):
    with torch.no_grad():
        size = x.abs()
    return x * size


def hooked(x):
    if (y := x.tanh()).requires_grad:
        y.register_hook(lambda g: 2 * g)
    return y


def forgiving(x):
    try:
        return x - x.mean(-1, keepdim=True)
    except Exception:
        return x


FUSED = {
    "clamped": pm.Gated(clamped),
    "every operation": TwoParts(oracle.every_operation),
    "sliced late": TwoParts(lambda x: torch.mul(*x.tanh().chunk(2, -1))),
    "straight through": lambda x: x + (x.clamp(-0.3, 0.3) - x).detach(),
    "detached gate": pm.Gated(lambda a, b: a.sigmoid().detach() * b * a),
    "one part unused": pm.Gated(lambda a, b: b**3),
    "in place": in_place,
    "where": lambda x: torch.where(x > 0.1, x, 0.0) + (x < 0).to(x.dtype) * torch.tensor(0.25),
    "module": torch.nn.Sequential(torch.nn.GELU("tanh"), torch.nn.ELU(0.3), torch.nn.Mish()),
    "identity": lambda x: x,
}
SCALE = torch.tensor(1.5, dtype=torch.float64)
UNFUSED = {
    "not elementwise": lambda x: x.softmax(-1),
    "mean is not": forgiving,
    "autograd.Function": lambda x: Reversed.apply(x).tanh(),
    "switches autograd": without_grad,
    "asks about autograd": hooked,
    "tensor other than": lambda x: (SCALE * x).tanh(),
    "converts to torch.float32": lambda x: x.float().double(),
    "more than two": pm.Gated(lambda a, b, c: a * b + c, 3),
    "have no atan": torch.atan,
}


def problem(f, device="cpu", **options):
    config = pm.MoEConfig(5, 3, 3, pm.TopK(2), f, expert_bias=True, **options)
    return (
        lambda params, x: pm.moe(params, x, config)[0],
        lambda params, x: oracle.layer(params, x, 2, f, slots=config.capacity),
        random_params(config, device),
        randn(4, 5, device=device),
    )


def primitives_in(f, *args):
    with Calls() as calls:
        f(*args)
    return calls.names


@matrix.each_transform
@pytest.mark.covers("Layer: your own activation")
def test_own_gate(transform, device):
    matrix.check(transform, *problem(pm.Gated(clamped), device))


@pytest.mark.parametrize("name", FUSED)
def test_it_is_fused_and_right_to_the_second_order(name, backend):
    layer, loop, *args = problem(FUSED[name], backend)
    assert primitives_in(layer, *args) == ["layer"]
    actual, expected = (
        matrix.autograd_hvp(matrix.scalar(f), (*args,), matrix.like((*args,), 1))
        for f in (layer, loop)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", ["straight through", "detached gate", "module"])
def test_third_order(name):
    matrix.check("third_order", *problem(FUSED[name]))


KINKED = [F.relu, F.relu6, F.leaky_relu, F.hardtanh, F.elu, F.softplus, F.hardswish, torch.abs]
KINKED += [lambda x: x.clamp(-1, 3), lambda x: torch.maximum(x, x * x), F.softshrink, torch.sign]


@pytest.mark.parametrize("f", KINKED)
def test_kinks_and_extremes_have_torchs_values_and_slopes(f, backend):
    points = [0, 0.5, 1, 3, 6, 20, 800]
    x = torch.tensor([*points, *(-p for p in points)], dtype=torch.float64, device=backend)[:, None]
    config = pm.MoEConfig(1, 1, 1, pm.TopK(1), f)
    params = matrix.tree_map(torch.ones_like, random_params(config, backend))
    actual = output_and_gradients(lambda x: pm.moe(params, x, config)[0], x)
    torch.testing.assert_close(actual, output_and_gradients(f, x))


@pytest.mark.parametrize("reason", UNFUSED)
def test_what_cannot_be_fused_is_right_and_says_why_once(reason):
    with pytest.warns(RuntimeWarning, match=f"runs unfused.*{reason}") as caught:
        matrix.check("backward", *problem(UNFUSED[reason]))
        matrix.check("backward", *problem(UNFUSED[reason]))
    assert len(caught) == 1


@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_a_changed_constant_is_seen(how):
    settings = {"slope": 0.3}
    layer, loop, *args = problem(lambda x: torch.sigmoid(settings["slope"] * x) * x)
    layer = matrix.compiled(layer) if how == "compiled" else layer
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*changed while compiled")
        for settings["slope"] in 0.3, 0.4, 1.0, -7.0:
            torch.testing.assert_close(*(output_and_gradients(f, *args) for f in (layer, loop)))


def test_a_changed_constant_leaves_the_formula_alone():
    first, second = (
        parse(fusing.text_of(lambda x, a=a: F.softplus(a * x), SCALE, 1, 4)[0]) for a in (0.3, 0.4)
    )
    assert first.formula == second.formula and first.constants != second.constants


@pytest.mark.transforms
def test_a_closed_over_tensor_has_a_gradient_and_can_be_mapped():
    def of(which):
        def f(scale, x):
            found = problem(lambda pre: (scale * pre).tanh())
            return found[which](params, x)

        return f

    params = problem(torch.tanh)[2]
    with pytest.warns(RuntimeWarning, match="tensor other than"):
        each = vmap(grad(lambda s, x: of(0)(s, x).sum()), (0, None), randomness="same")
        actual = each(scales := torch.stack([SCALE, -SCALE]), x := randn(4, 5))
    expected = [matrix.autograd(lambda s: of(1)(s, x).sum(), s)[0] for s in scales]
    torch.testing.assert_close(actual, torch.stack(expected))


@pytest.mark.transforms
def test_compiled_it_is_fused_too():
    layer, _, *args = problem(pm.Gated(clamped))
    graphs = []

    def backend(graph, inputs):
        graph.graph.eliminate_dead_code()
        graphs.append(str(graph.graph))
        return graph

    matrix.compiled(layer, backend)(*args)
    assert "puremoe.experts" in graphs[0] and "grouped_matmul" not in graphs[0]


@pytest.mark.transforms
@pytest.mark.parametrize("reason", ["not elementwise", "autograd.Function", "switches autograd"])
def test_compiled_it_is_refused_too(reason):
    with pytest.warns(RuntimeWarning, match="runs unfused"):
        matrix.check("compile", *problem(UNFUSED[reason]))


def test_a_function_that_keeps_its_argument_ends_with_real_values():
    kept = {}
    layer, _, *args = problem(lambda x: kept.setdefault(len(kept), x).tanh())
    with pytest.warns(RuntimeWarning, match="keeps a tensor"):
        layer(*args)
    assert kept[len(kept) - 1].sum().isfinite()
    with pytest.raises(RuntimeError, match="has no values"):
        kept[0].sum()


def test_a_first_call_may_come_in_any_mode():
    for slope, mode in (0.11, torch.inference_mode), (0.12, torch.autograd.detect_anomaly):
        layer, loop, *args = problem(lambda x, slope=slope: F.leaky_relu(x.square() - 1, slope))
        with warnings.catch_warnings(action="ignore", category=UserWarning), mode():
            torch.testing.assert_close(layer(*args), loop(*args))
    layer, loop, *args = problem(lambda x: F.leaky_relu(x, 0.13), capacity=2)
    matrix.check("backward", lambda *a: checkpoint(layer, *a, use_reentrant=False), loop, *args)
