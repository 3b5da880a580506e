import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from tests import matrix, oracle
from tests.helpers import exact, randn, random_params

close = torch.testing.assert_close
CONFIG = pm.MoEConfig(16, 16, 4, pm.TopK(2))


def language_model(layer):
    """Both the embedding and the layer are used twice."""

    def loss(params, tokens, scale):
        x = params["embedding"][tokens]
        for _ in range(2):
            x = x + layer(params["moe"], x)
        return scale * (x @ params["embedding"].T).logsumexp(-1).mean()

    return loss


@pytest.mark.parametrize(
    ("device", "chunk_size"),
    [("cpu", None), ("cpu", 1), ("cpu", 2), pytest.param("cuda", None, marks=pytest.mark.gpu)],
)
def test_against_a_loop(device, chunk_size):
    params = {"embedding": randn(7, 16), "moe": random_params(CONFIG), "idle": randn(2)}
    batch = torch.randint(7, (5, 3)), torch.tensor([1.0, 0.0, 0.01, 2.0, 0.5]).double()
    truth = language_model(lambda params, x: oracle.layer(params, x, 2))
    each = [
        matrix.autograd(lambda p, example=example: truth(p, *example), params)[0]
        for example in zip(*batch, strict=True)
    ]
    norms = torch.stack([torch.cat([x.flatten() for x in tree_leaves(g)]).norm() for g in each])
    limit = norms.median().item()
    scales = (limit / norms).clamp(max=1)
    total = tree_map(lambda *gs: sum(g * s for g, s in zip(gs, scales, strict=True)), *each)

    loss = language_model(pm.remat(lambda params, x: pm.moe(params, x, CONFIG)[0]))
    params, batch = tree_map(lambda x: x.to(device), (params, batch))
    close(exact(pm.per_example_grad_norms(loss, params, *batch, chunk_size=chunk_size)), norms)
    actual = pm.clipped_grad_sum(loss, params, *batch, max_norm=limit, chunk_size=chunk_size)
    close(exact(actual), (total, norms))


def test_a_leafs_gradients_are_freed_before_the_next_are_made():
    made, alive = [], []

    def see(gradient):
        alive.append(sum(storage() is not None for storage in made))
        made.append(weakref.ref(torch.func.debug_unwrap(gradient).untyped_storage()))

    def loss(weights, x):
        for w in weights:
            w = w.view_as(w)
            w.register_hook(see)
            x = torch.tanh(w @ x)
        return x.sum()

    pm.per_example_grad_norms(loss, [randn(3, 3) for _ in range(4)], randn(5, 3))
    assert alive == [0] * 4


def test_the_default_chunk_does_not_grow_with_the_batch():
    chunks = []

    def loss(w, x):
        chunks.append(len(torch.func.debug_unwrap(x)))
        return w[0].sum() * x

    pm.per_example_grad_norms(loss, [torch.ones(1 << 18)] * 2, torch.ones(8))
    assert chunks == [3, 3, 2]


def test_half_precision_does_not_overflow():
    w, x = torch.zeros(4, dtype=torch.float16), torch.full((2, 4), 6e4, dtype=torch.float16)
    close(pm.per_example_grad_norms(lambda w, x: (w * x).sum(), w, x), torch.full((2,), 1.2e5))


def test_integer_leaves_and_empty_batches():
    def loss(params, x):
        return params["w"] @ x * params["n"]

    params, x = {"w": torch.ones(2), "n": torch.tensor(2)}, torch.tensor([[3.0, 4.0]])
    for rows, total, norms in (1, [0.6, 0.8], [10.0]), (0, [0.0, 0.0], []):
        expected = {"w": torch.tensor(total), "n": torch.tensor(0)}, torch.tensor(norms)
        close(pm.clipped_grad_sum(loss, params, x[:rows], max_norm=1.0), expected)


W, X = torch.ones(2), torch.ones(3, 2)


@pytest.mark.parametrize(
    ("loss", "args", "options", "message"),
    [
        (torch.mul, (W, X), {}, "not a floating-point scalar"),
        (torch.dot, (W,), {}, "no tensor in batch"),
        (torch.dot, (W, X, W), {}, r"batch\[1\] has 2 examples, but batch\[0\] has 3"),
        (torch.dot, (W.long(), X), {}, "params holds no floating-point tensor"),
        (torch.dot, (W, X), {"chunk_size": 0}, "chunk_size is 0"),
        (torch.dot, (W, X), {"max_norm": -1.0}, "max_norm"),
    ],
)
def test_bad_input(loss, args, options, message):
    with pytest.raises((ValueError, TypeError), match=f"clipped_grad_sum: .*{message}"):
        pm.clipped_grad_sum(loss, *args, **{"max_norm": 1.0, **options})


@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize("bad", [[torch.inf, 0], [torch.nan, 1], [0, 0]], ids=str)
def test_an_example_without_a_finite_gradient_adds_nothing(bad, chunk_size, device):
    def loss(w, x):  # A mean over the entries that are not padding.
        return w @ x / (x != 0).sum()

    w, examples = torch.ones(2, device=device), torch.tensor([bad, [6.0, 8], bad], device=device)
    total, norms = pm.clipped_grad_sum(loss, w, examples, max_norm=1, chunk_size=chunk_size)
    torch.testing.assert_close(total, torch.tensor([0.6, 0.8], device=device))
    assert norms.isfinite().tolist() == [False, True, False]
    assert not pm.clipped_grad_sum(loss, w, examples[::2], max_norm=1)[0].any()


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("count", [3, 0])
def test_aux_and_frozen_leaves(count, chunk_size):
    def loss(params, x):
        return (params["w"] + 100 * params["base"]) @ x, {"twice": 2 * x}

    params = {"w": torch.ones(2), "base": torch.ones(2)}
    x = torch.tensor([[3.0, 4.0], [0.0, 0.5], [-6.0, 8.0]])[:count]
    options = {"has_aux": True, "frozen": {"w": False, "base": True}, "chunk_size": chunk_size}
    norms, aux = torch.tensor([5.0, 0.5, 10.0])[:count], {"twice": 2 * x}
    close(pm.per_example_grad_norms(loss, params, x, **options), (norms, aux))
    total, *others = pm.clipped_grad_sum(loss, params, x, max_norm=1.0, **options)
    close((total["w"], others), (torch.tensor([0.0, 2.1 if count else 0.0]), [norms, aux]))
    adamw = pm.adamw(0.1, weight_decay=0.5)
    assert torch.equal(adamw.step(params, total, adamw.init(params))[0]["base"], params["base"])
