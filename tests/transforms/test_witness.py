"""`remat` notices when its second run is not its first."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch.func import grad, jacrev, vmap
from torch.nn import functional as F

import puremoe as pm
from puremoe.kernels import backend
from tests import matrix

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
SCALE = 2.0

TRANSFORMS = {
    "backward": lambda f: lambda x: matrix.through_backward(lambda x, _: f(x), x, ()),
    "grad": grad,
    "value_and_grad": pm.value_and_grad,
    "jacrev": jacrev,
    "second order": lambda f: grad(lambda x: grad(f)(x).sum()),
    "vmap of grad": lambda f: vmap(vmap(grad(f), 1), 2),
    "grad of vmap": lambda f: grad(lambda x: vmap(f, 1)(x).sum()),
}


@pytest.mark.transforms
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kind", ["dict", "attribute", "global", "tensor", "generator", "iterator"])
def test_a_change_between_the_runs_is_refused(kind, transform, monkeypatch):
    table, box, tensor = {"s": 2.0}, SimpleNamespace(s=2.0), torch.tensor(2.0)
    array, generator, numbers = tensor.numpy(), random.Random(0), iter(range(2, 99))
    read = {
        "dict": lambda: table["s"],
        "attribute": lambda: box.s,
        "global": lambda: SCALE,
        "tensor": lambda: tensor.clone(),
        "generator": generator.random,
        "iterator": lambda: next(numbers),
    }[kind]
    block = pm.remat(lambda x: x * x * read())

    def twice(x):
        y = block(x)
        table["s"] = box.s = 3.0
        monkeypatch.setitem(globals(), "SCALE", 3.0)
        array.fill(3)
        return block(y).sum()

    x = torch.rand(2, 3, 4)
    with pytest.raises(ValueError, match="second run gave another result"):
        TRANSFORMS[transform](twice)(x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [1, 5, 1024, 1025, 200_003])
def test_a_sketch_tells_rounding_from_a_change(size, dtype, device):
    kernels, eps = backend.load("sketch", device), torch.finfo(dtype).eps
    x = (1 + torch.rand(size, device=device)).to(dtype) * 100
    x[1::7], x[2::11] = torch.inf, torch.nan
    before = kernels.sketch(x)
    assert before.numel() <= 1100 + size / 120

    def distance(y):
        return (kernels.sketch(y) - before).norm() / before.norm()

    assert distance(torch.cat([x[:1], x])[1:]) == 0 and distance(x * (1 + eps)) < 3 * eps
    spike = x.clone()
    spike[-1 if x[-1].isfinite() else 0] = -60_000
    for changed in x * 1.1, -x, spike, *[x.flip(0), x.roll(1024)] * (size > 1024):
        assert distance(changed) > 0.03


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64], ids=str)
def test_runs_that_differ_by_rounding_pass(dtype, device):
    x = torch.randn(64, 3000, device=device).to(dtype).requires_grad_()
    orders = iter([torch.randperm(64, device=device) for _ in range(2)])
    y = pm.remat(lambda x: x[next(orders)].view(4, 16, -1).sum(1).sum(0))(x)
    y.backward(torch.ones_like(y))
    assert (x.grad == 1).all()


ALONG_AXES = {
    "cat": lambda x: torch.cat([x, x]),
    "softmax": lambda x: x.softmax(0),
    "log_softmax": lambda x: x.log_softmax(-1),
    "cumsum": lambda x: x.cumsum(0),
    "select": lambda x: x[1],
    "slice": lambda x: x[1:, ::2],
    "sort": lambda x: x.sort(0)[0],
    "topk": lambda x: x.topk(2)[0],
    "mean": lambda x: x.mean(1),
    "var": lambda x: x.var(1),
    "norm": lambda x: x.norm(dim=1),
    "transpose": lambda x: x.transpose(0, 1),
    "diagonal": lambda x: x.diagonal(1),
    "split": lambda x: x.split(2)[1],
    "unbind": lambda x: x.unbind()[1],
    "unsqueeze": lambda x: x.unsqueeze(1),
    "gather": lambda x: x.gather(0, x.argsort(0)),
    "embedding": lambda x: F.embedding(torch.tensor([1, 2, 1]), x[0], padding_idx=2),
    "conv": lambda x: F.conv1d(x, x[..., :2]),
    "group_norm": lambda x: F.group_norm(x, 2),
    "layer_norm": lambda x: F.layer_norm(x, (6,)),
    "glu": lambda x: F.glu(x, 1),
    "bmm": lambda x: x.mT @ x,
    "baddbmm": lambda x: torch.baddbmm(x[..., :4], x, x.mT),
    "cross_entropy": lambda x: F.cross_entropy(x[0], torch.tensor([0, 1, 2, 3])),
}


@pytest.mark.parametrize("name", ALONG_AXES)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_batch_axis_is_no_change(name, axis):
    def gradients(f):
        return vmap(grad(lambda x: f(x).sin().sum()), axis)(x.movedim(0, axis))

    f, x = ALONG_AXES[name], torch.randn(5, 3, 4, 6, dtype=torch.float64)
    torch.testing.assert_close(gradients(pm.remat(f)), gradients(f))


def test_a_result_of_another_shape_is_refused():
    lengths, x = iter([2, 1]), torch.ones(3, requires_grad=True)
    with pytest.raises(ValueError, match="second run"):
        pm.remat(lambda x: x[: next(lengths)])(x).sum().backward()


@pytest.mark.gpu
def test_the_host_does_not_wait():
    x, gradient = torch.randn(5000, device="cuda"), grad(lambda x: pm.remat(torch.sin)(x).sum())
    gradient(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = gradient(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, x.cos())


@pytest.mark.transforms
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("gradient", [grad, lambda f: lambda x: pm.value_and_grad(f)(x)[1]])
def test_a_gradient_compiles_inside_remat(gradient, depth):
    f, x = gradient(lambda x: x.sin().sum()), torch.randn(3, requires_grad=True)
    for _ in range(depth):
        f = pm.remat(f)
    y = matrix.compiled(f)(x)
    torch.testing.assert_close((y, *torch.autograd.grad(y.sum(), x)), (x.cos(), -x.sin()))
    torch.testing.assert_close(grad(pm.remat(torch.sum))(x), torch.ones(3))


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [("ieee", "tf32"), ("tf32", "ieee")], ids=str)
def test_tf32_in_one_run_is_rounding(settings, matmul):
    x = torch.randn(512, 512, device="cuda", requires_grad=True)
    matmul.fp32_precision = settings[0]
    y = pm.remat(lambda x: x @ x @ x)(x)
    matmul.fp32_precision = settings[1]
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, x @ x @ x)))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(x, factor):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, g):
        return -ctx.factor * g, None


SAME_RESULT = {
    "number": lambda w, box: w * box.number,
    "divisor": lambda w, box: w / box.number,
    "alpha": lambda w, box: torch.add(w, w, alpha=box.number),
    "derived scalar": lambda w, box: w * box.filled[0].sqrt(),
    "filled": lambda w, box: w * box.filled,
    "rebound": lambda w, box: w * box.rebound,
    "reversal": lambda w, box: Reversal.apply(w, box.number),
    "detached": lambda w, box: w.sin() if box.number == 2 else w.detach().sin(),
}


@pytest.mark.transforms
@pytest.mark.parametrize("transform", ["backward", "grad", "value_and_grad", "second order"])
@pytest.mark.parametrize("kind", SAME_RESULT)
def test_a_change_that_only_the_gradient_shows_is_refused(kind, transform):
    def loss(w, value):
        box = SimpleNamespace(number=2, filled=torch.full([3], 2.0), rebound=torch.full([3], 2.0))
        y = pm.remat(lambda w: SAME_RESULT[kind](w, box))(w)
        box.number, box.rebound = value, torch.full([3], float(value))
        if value != 2:
            box.filled.detach().fill_(value)
        return y.sum()

    TRANSFORMS[transform](lambda w: loss(w, 2))(torch.zeros(3))
    with pytest.raises(ValueError, match="second run"):
        TRANSFORMS[transform](lambda w: loss(w, 3))(torch.zeros(3))


def test_another_scale_on_experts_that_give_zero_is_refused():
    box, config = SimpleNamespace(router=pm.TopK(2)), pm.MoEConfig(4, 3, 3, pm.TopK(2))
    params = pm.init_moe(pm.key(0), config)
    params["experts"]["down"].zero_().requires_grad_()
    y = pm.remat(lambda p: pm.moe(p, torch.ones(2, 4), config, router=box.router)[0])(params)
    box.router = pm.TopK(2, scale=2.0)
    with pytest.raises(ValueError, match="second run"):
        y.sum().backward()
