import weakref
from functools import partial

import pytest
import torch

import puremoe as pm
from tests import matrix
from tests.helpers import randn

close = torch.testing.assert_close


@pytest.mark.parametrize("microbatches", [1, 2, 3, 4, 7])
def test_gives_the_whole_batch(microbatches):
    def loss(w, batch, *, power):
        return ((w @ batch["x"] - batch["y"]) ** power).mean()

    w, batch = randn(3), {"x": randn(3, 7), "y": randn(7)}
    in_dims = None, {"x": -1, "y": 0}
    f = pm.accumulate(pm.value_and_grad(loss), microbatches=microbatches, in_dims=in_dims)
    (expected,) = matrix.autograd(lambda w: loss(w, batch, power=4), w)
    close(f(w, batch, power=4), (loss(w, batch, power=4), expected))


def test_weights_count_real_tokens():
    def loss(w, x, mask):
        return ((x * w).sin() * mask).sum() / mask.sum()

    w, x, mask = randn(), randn(6), torch.tensor([0, 0, 1, 1, 1, 0]).bool()
    f = pm.accumulate(
        pm.value_and_grad(loss), microbatches=3, in_dims=(None, 0, 0), weight=lambda *a: a[2].sum()
    )
    close(f(w, x, mask), (loss(w, x, mask), *matrix.autograd(lambda w: loss(w, x, mask), w)))


def test_a_batch_with_no_real_token_gives_zeros():
    def loss(w, mask):
        return (w * mask).sum() / mask.sum().clamp(min=1)

    f = pm.accumulate(
        pm.value_and_grad(loss), microbatches=2, in_dims=(None, 0), weight=lambda _, m: m.sum()
    )
    assert f(randn(), torch.zeros(4, dtype=torch.bool)) == (0, 0)


def test_sums_in_float32():
    x = torch.ones(600, dtype=torch.bfloat16)  # A bfloat16 sum of these shares stops at 0.5.
    f = pm.accumulate(lambda x: (x.mean(), x.long().sum()), microbatches=600, in_dims=0)
    mean, count = f(x)
    close(mean, x[0], rtol=0, atol=0)
    close(count, torch.tensor(1.0))


def test_keeps_no_result_and_changes_none():
    results, constant = [], torch.ones(2)

    def f(x):
        assert all(result() is None for result in results)
        y = x.mean(0)
        results.append(weakref.ref(y))
        return y, constant

    close(pm.accumulate(f, microbatches=3, in_dims=0)(torch.ones(3, 2)), (torch.ones(2),) * 2)
    assert len(results) == 3
    assert constant.tolist() == [1, 1]


X = torch.ones(3)


@pytest.mark.parametrize(
    ("f", "microbatches", "in_dims", "args", "message"),
    [
        (torch.sum, 0, 0, (X,), "microbatches is 0"),
        (torch.sum, 4, 0, (X,), "microbatches is 4, but there are 3 examples"),
        (torch.sum, 2, (0, 0), (X,), "does not match the 1 positional"),
        (torch.sum, 2, "0", (X,), "only integers and None"),
        (torch.sum, 2, None, (X,), "no tensor in args has a batch axis"),
        (torch.sum, 2, 1, (X,), r"args\[0\] has shape \[3\], with no batch axis 1"),
        (torch.dot, 2, 0, (X, X[:2]), r"args\[1\] has 2 examples, but args\[0\] has 3"),
        (lambda x: {"y": x}, 2, 0, (X,), r'result\["y"\] has shape \[2\] in one slice and \[1\]'),
        (lambda x: list(x), 2, 0, (X,), "one slice gave"),
        (lambda x: "a", 2, 0, (X,), "result is a str"),
    ],
)
def test_bad_input(f, microbatches, in_dims, args, message):
    with pytest.raises((ValueError, TypeError), match=f"accumulate: .*{message}"):
        pm.accumulate(f, microbatches=microbatches, in_dims=in_dims)(*args)


def masked_mean(w, x, mask):
    return (w * x * mask).sum() / mask.sum()


@pytest.mark.transforms
@pytest.mark.parametrize(
    "mask", [[1, 1, 0, 0], [0, 0, 0, 0, 1], [0, 0, 1, 0, 0], [1, 0, 0, 0, 0, 0, 1]], ids=str
)
@pytest.mark.parametrize("slices", [2, 3])
def test_an_empty_slice_leaves_the_gradient_alone(mask, slices, device):
    mask, w = torch.tensor(mask, device=device), torch.tensor(1.0, device=device)
    x = torch.arange(1.0, 2 * len(mask), 2, device=device)
    options = {"microbatches": slices, "weight": lambda *args: args[-1].sum()}
    passed = pm.accumulate(masked_mean, in_dims=(None, 0, 0), **options)

    def closed_over(w, x, mask):
        return pm.accumulate(lambda *a: masked_mean(w, *a), in_dims=0, **options)(x, mask)

    expected = torch.func.grad(masked_mean, (0, 1))(w, x, mask)
    for f in passed, closed_over:
        torch.testing.assert_close(torch.func.grad(f, (0, 1))(w, x, mask), expected)
    assert torch.func.grad(passed)(w, x, 0 * mask) == 0

    def slope(u):  # Only the tangent is differentiated.
        return torch.func.jvp(lambda w: passed(w, x, 0 * mask), (w,), (u,))[1]

    assert torch.func.grad(slope)(w) == 0


@pytest.mark.transforms
def test_on_a_mesh_an_empty_slice_is_right_or_refused():
    x, mask = torch.arange(8.0), torch.tensor([1, 1, 0, 0, 1, 1, 1, 1])

    def on_mesh(mean, order):
        def step(x, mask):
            options = {"in_dims": (None, 0, 0), "weight": lambda *args: args[-1].sum()}
            outer, inner = order(torch.func.grad, partial(pm.accumulate, microbatches=2, **options))
            return outer(inner(mean))(x.new_ones(()), x, mask)[None]

        specs = {"in_specs": pm.P("dp"), "out_specs": pm.P("dp")}
        return pm.shard_map(step, pm.simulated_mesh(dp=2), **specs)(x, mask).tolist()

    def safe_mean(w, x, mask):
        return (w * x * mask).sum() / mask.sum().clamp(min=1)

    assert on_mesh(safe_mean, lambda *fs: fs) == on_mesh(masked_mean, lambda *fs: fs[::-1])
    assert on_mesh(safe_mean, lambda *fs: fs) == [0.5, 5.5]
    with pytest.raises(ValueError, match="slice of weight zero"):
        on_mesh(masked_mean, lambda *fs: fs)
