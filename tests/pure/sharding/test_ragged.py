import pytest
import torch
from torch.func import grad, jvp, vmap

import puremoe as pm
from tests.matrix import autograd, compiled
from tests.ranks import on

AXIS = ("a", "b")


def oracle(rows, counts, capacity):
    """What each rank receives, from each rank's `[R, ...]` and `[n]`."""
    sent = [x[: sum(c)].split(c) for x, c in zip(rows, counts.tolist(), strict=True)]
    arrived = [torch.cat([pieces[j] for pieces in sent]) for j in range(len(sent))]
    return [
        torch.cat([x, x.new_zeros((capacity or len(x)) - len(x), *x.shape[1:])]) for x in arrived
    ]


def random_counts(*batch, rows):
    """Counts `[4, *batch, 4]` that leave some rows over as padding."""
    targets = torch.randint(0, 5, (4, *batch, rows))
    return torch.nn.functional.one_hot(targets, 5).sum(-2)[..., :4]


def by_rank(world, f, axis=AXIS):
    def local(*rows):
        return tuple(y[None] for y in f(*(x[0] for x in rows)))

    return pm.shard_map(local, world.mesh(a=2, b=2), in_specs=pm.P(axis), out_specs=pm.P(axis))


@pytest.mark.parametrize("hierarchical", [False, True])
@pytest.mark.parametrize("axis", [("a", "b"), ("b", "a")], ids=str)
@on()
def test_rows_arrive_in_order_and_go_back(world, axis, hierarchical):
    rows, options = torch.randn(4, 6, 3).to(world.device), {"hierarchical": hierarchical}
    ids = torch.arange(24, device=world.device).view(4, 6)
    skewed = torch.tensor([[0, 0, 6, 0]] * 4)

    def there_and_back(rows, ids, counts):
        both, received = pm.ragged_all_to_all([rows, ids], counts, axis, capacity=24, **options)
        back, sent = pm.ragged_all_to_all(both[0], received, axis, capacity=6, **options)
        return *both, received, back, sent

    for counts in (random_counts(rows=6), random_counts(rows=6), skewed, 0 * skewed):
        counts = counts.to(world.device)
        used = torch.arange(6, device=world.device) < counts.sum(1, keepdim=True)
        arrived = [torch.stack(oracle(x, counts, 24)) for x in (rows, ids)]
        expected = *arrived, counts.T, rows * used[..., None], counts
        actual = by_rank(world, there_and_back, axis)(rows, ids, counts)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.transforms
@pytest.mark.parametrize("hierarchical", [False, True])
@pytest.mark.parametrize("capacity", [None, 20])
@on()
def test_counts_may_be_batched(world, capacity, hierarchical):
    rows = torch.randn(4, 5, 2).double().to(world.device)
    counts = random_counts(2, 3, rows=5).to(world.device)

    def weighed(y):
        return (y.sin() * torch.arange(1, len(y) + 1, device=y.device)[:, None]).sum()

    def loss(rows, counts):
        options = {"capacity": capacity, "hierarchical": hierarchical}
        y = pm.ragged_all_to_all(rows, counts, AXIS, **options)[0]
        return pm.psum(weighed(y) * (1 + pm.axis_index(AXIS)), AXIS)

    def derivatives(rows, counts):
        slope = jvp(lambda x: loss(x, counts), (rows,), (rows,))[1]
        return grad(loss)(rows, counts), slope

    def true_gradient(counts):
        def true_loss(rows):
            return sum(weighed(y) * (1 + j) for j, y in enumerate(oracle(rows, counts, capacity)))

        return autograd(true_loss, rows)[0]

    gradients, slopes = by_rank(world, vmap(vmap(derivatives, (None, 0)), (None, 0)))(rows, counts)
    expected = torch.stack([true_gradient(c) for c in counts.flatten(1, 2).unbind(1)], 1)
    torch.testing.assert_close(gradients.flatten(1, 2), expected)
    torch.testing.assert_close(slopes[0].flatten(), (expected * rows[:, None]).sum((0, 2, 3)))


@pytest.mark.parametrize("hierarchical", [False, True])
@on("gloo", "nccl")
def test_real_ranks_hold_only_the_rows_that_they_receive(world, hierarchical):
    counts = torch.tensor([[2, 0, 3, 0], [0, 0, 0, 0], [1, 0, 0, 1], [0, 0, 7, 0]])
    rows = [torch.randn(n, 3).to(world.device) for n in (5, 0, 3, 7)]

    def exchange(x):
        return pm.ragged_all_to_all(x, counts[world.rank], AXIS, hierarchical=hierarchical)[0]

    x, spec = rows[world.rank].requires_grad_(), pm.P(AXIS)
    y = pm.shard_map(exchange, world.mesh(a=2, b=2), in_specs=spec, out_specs=spec, local=True)(x)
    torch.testing.assert_close(y, oracle(rows, counts, None)[world.rank], rtol=0, atol=0)
    assert y.untyped_storage().nbytes() == counts[:, world.rank].sum() * 3 * 4
    y.square().sum().backward()
    sent = torch.arange(len(x), device=x.device) < counts[world.rank].sum().item()
    torch.testing.assert_close(x.grad, 2 * x * sent[:, None])


@pytest.mark.transforms
@on("gloo", "nccl")
def test_per_example_gradients_compile_with_batched_counts(world):
    rows, counts = torch.randn(4, 3, 2).to(world.device), random_counts(2, rows=3).to(world.device)

    def loss(rows, counts):
        return pm.ragged_all_to_all(rows, counts, AXIS)[0].square().sum()

    per_example = compiled(vmap(grad(loss), (None, 0)))
    (actual,) = by_rank(world, lambda *args: [per_example(*args)])(rows, counts)
    sent = torch.arange(3, device=world.device) < counts.sum(-1, keepdim=True)
    torch.testing.assert_close(actual, 2 * rows[:, None] * sent[..., None])


@on("simulated", "gloo")
def test_bad_counts_stop_every_rank(world):
    rows, fine = torch.zeros(4, 3, 2), torch.tensor([[1, 0, 0, 0]] * 4)

    def exchange(counts, rows=rows, wrap=lambda x: x, **options):
        by_rank(world, lambda x, c: pm.ragged_all_to_all(wrap(x), c, AXIS, **options))(rows, counts)

    def on_rank_2(counts):
        return torch.cat([fine[:2], torch.tensor([counts]), fine[3:]])

    with pytest.raises(ValueError, match="rank 0 would receive 4 rows, but its capacity is 3"):
        exchange(fine, capacity=3)
    with pytest.raises(ValueError, match=r"rank 2 has 3 rows, and cannot send counts \[2, 2, 0, 0"):
        exchange(on_rank_2([2, 2, 0, 0]))
    with pytest.raises(ValueError, match=r"cannot send counts \[-1, 2, 0, 0"):
        exchange(on_rank_2([-1, 2, 0, 0]))
    with pytest.raises(ValueError, match=r"counts has shape \[3\], but mesh axis .* has 4 ranks"):
        exchange(fine[:, :3])
    with pytest.raises(TypeError, match=r"integers, but is torch\.float32"):
        exchange(fine.float())
    with pytest.raises(ValueError, match=r"rows\[1\] has 2 rows, but rows\[0\] has 3"):
        exchange(fine, wrap=lambda x: [x, x[:2]])
    with pytest.raises(ValueError, match="capacity is -1"):
        exchange(fine, capacity=-1)
