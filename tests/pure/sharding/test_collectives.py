import functools
import itertools
from functools import partial
from unittest import mock

import pytest
import torch
from torch.func import grad, vjp, vmap

import puremoe as pm
from puremoe.kernels.runtime.agreement import Agreement
from puremoe.pure import tree
from tests.ranks import on
from tests.recordings import cases

SQUARE = {"a": 2, "b": 2}
# Written out by hand: the ranks of each group, in the axis's order.
GROUPS = {
    "a": [[0, 2], [1, 3]],
    "b": [[0, 1], [2, 3]],
    ("a", "b"): [[0, 1, 2, 3]],
    ("b", "a"): [[0, 2, 1, 3]],
}


def by_rank(mesh, f, *args):
    """`f` of each rank's row of the arguments, with a row for each rank's result."""

    def local(*rows):
        return tree.map(lambda y: y[None], f(*(x[0] for x in rows)))

    spec = pm.P(tuple(mesh.shape))
    return pm.shard_map(local, mesh, in_specs=spec, out_specs=spec)(*args)


def expect(groups, x, f):
    """Stack, by rank, `f(the group's values, the position in it)`."""
    found = {rank: f([x[r] for r in g], i) for g in groups for i, rank in enumerate(g)}
    return torch.stack([found[rank] for rank in sorted(found)])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def whole_numbers(world, *shape, dtype=torch.float32):
    """Their sums are exact in any order."""
    return torch.randint(-20, 20, shape).to(world.device, dtype)


@pytest.mark.parametrize("axis", GROUPS, ids=str)
@on()
def test_values_on_a_square_mesh(world, axis):
    x, n = whole_numbers(world, 4, 4, 8), len(GROUPS[axis][0])
    ring = [(i, (i + 1) % n) for i in range(n)]
    pairs = [
        (lambda x: pm.psum(x, axis), lambda xs, i: sum(xs)),
        (lambda x: pm.pvary(x, axis), lambda xs, i: xs[i]),
        (lambda x: pm.pmean(x, axis), lambda xs, i: sum(xs) / n),
        (lambda x: pm.pmax(x, axis), lambda xs, i: torch.stack(xs).max(0).values),
        (lambda x: pm.shard(x, axis, dim=1), lambda xs, i: xs[i].chunk(n, 1)[i]),
        (lambda x: pm.unshard(x, axis, dim=0), lambda xs, i: torch.cat(xs)),
        (lambda x: pm.all_gather(x, axis, dim=-1), lambda xs, i: torch.cat(xs, 1)),
        (lambda x: pm.psum_scatter(x, axis, dim=1), lambda xs, i: sum(xs).chunk(n, 1)[i]),
        (lambda x: pm.ppermute(x, axis, ring), lambda xs, i: xs[i - 1]),
        (lambda x: pm.ppermute(x, axis, [(0, 1)]), lambda xs, i: xs[0] * (i == 1)),
        (lambda x: pm.axis_index(axis), lambda xs, i: torch.tensor(i, device=x.device)),
        (lambda x: x * pm.axis_size(axis), lambda xs, i: xs[i] * n),
        (
            lambda x: grad(lambda w: (pm.pvary(w, axis) * x).sum())(pm.pmax(x, axis)),
            lambda xs, i: sum(xs),
        ),
    ]
    for split, concat, staged in itertools.product((0, 1), (0, 1), (False, True)):
        options = {"split_dim": split, "concat_dim": concat, "hierarchical": staged}
        pairs.append(
            (
                lambda x, options=options: pm.all_to_all(x, axis, **options),
                lambda xs, i, s=split, c=concat: torch.cat([x.chunk(n, s)[i] for x in xs], c),
            )
        )
    before = x.clone()
    actual = by_rank(world.mesh(**SQUARE), lambda x: [f(x) for f, _ in pairs], x)
    assert_same(actual, [expect(GROUPS[axis], x, oracle) for _, oracle in pairs])
    assert_same(x, before)


@pytest.mark.parametrize("tp", [1, 2, 4])
@on()
def test_tensor_groups_of_four_ranks(world, tp):
    groups = torch.arange(4).view(-1, tp).tolist()

    def regions(x):
        return pm.psum(x, "tp"), pm.shard(x, "tp", dim=-1), pm.unshard(x, "tp", dim=-1)

    oracles = (
        lambda xs, i: sum(xs),
        lambda xs, i: xs[i].chunk(tp, -1)[i],
        lambda xs, i: torch.cat(xs, -1),
    )
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.int16, torch.complex64):
        x = whole_numbers(world, 4, 3, 8, dtype=dtype)
        actual = by_rank(world.mesh(dp=4 // tp, tp=tp), regions, x)
        assert_same(actual, tuple(expect(groups, x, oracle) for oracle in oracles))


RECORDED = {
    "copy": (pm.pvary, {}),
    "reduce": (pm.psum, {}),
    "split": (pm.shard, {"shard_dim": "dim"}),
    "gather": (pm.unshard, {"gather_dim": "dim"}),
    "gather_sum_back": (pm.all_gather, {"gather_dim": "dim"}),
    "reduce_scatter": (pm.psum_scatter, {"shard_dim": "dim"}),
    "all_to_all": (pm.all_to_all, {"shard_dim": "split_dim", "gather_dim": "concat_dim"}),
}


@cases("collectives")
@on()
def test_recorded_collectives(world, case):
    names = ("a", "b")
    mesh = world.mesh(**dict(zip(names, case.option("mesh"), strict=True)))
    for name, recorded in case.option("ops").items():
        options = dict(recorded)
        (collective, keywords), axis = RECORDED[options.pop("op")], options.pop("axis")
        axis = names[axis] if isinstance(axis, int) else tuple(names[i] for i in axis)
        dims = {keywords[option]: value for option, value in options.items()}

        def both_ways(x, dy, collective=collective, axis=axis, dims=dims):
            """The recordings have a value for each rank, even where one is to be replicated."""
            f = partial(collective, axis=axis, **dims)
            is_lifted = collective in (pm.pvary, pm.shard)
            pullback = vjp(f, pm.psum(x, axis) if is_lifted else x)[1]
            if collective not in (pm.psum, pm.unshard):
                return f(x), pullback(dy)[0]
            each = [pullback(one)[0] for one in pm.unshard(dy[None], axis, dim=0)]
            return f(x), pm.shard(torch.stack(each), axis, dim=0)[0]

        inputs = (case.array(key).to(world.device) for key in ("x", f"{name}.dy"))
        y, dx = by_rank(mesh, both_ways, *inputs)
        case.check(f"{name}.y", y)
        case.check(f"{name}.grad_x", dx)
    case.finish()


@on()
def test_leaves_of_every_kind_travel_in_a_tree(world):
    axis, mesh = ("b", "a"), world.mesh(**SQUARE)
    dtypes = torch.float64, torch.float16, torch.int16, torch.bool, torch.float8_e4m3fn
    leaves = [whole_numbers(world, 4, 4, k, dtype=t) for t in dtypes for k in (0, 1, 3)]
    leaves += [whole_numbers(world, 4, 5, 4).mT, whole_numbers(world, 4, 4, 70_000)]

    def move(*xs):
        return pm.all_to_all({"xs": xs, "none": None}, axis, split_dim=0, concat_dim=1)

    moved = by_rank(mesh, move, *leaves)
    assert moved["none"] is None
    for actual, x in zip(moved["xs"], leaves, strict=True):
        assert actual.dtype == x.dtype
        oracle = expect(GROUPS[axis], x.double(), lambda xs, i: torch.cat([x[i] for x in xs])[None])
        assert_same(actual.double(), oracle)


@pytest.mark.parametrize("name", ["uint8", "int8", "uint16", "int16", "uint32", "uint64", "int64"])
@on()
def test_integers_of_every_width_are_reduced(world, name):
    mesh, axis, dtype = world.mesh(**SQUARE), ("a", "b"), getattr(torch, name)
    top = torch.iinfo(dtype).max
    # Each column's sum fits, and one rank's entry has the highest bit set.
    rows = [[top - 9 if rank == column else column for column in range(4)] for rank in range(4)]
    columns = list(zip(*rows, strict=True))
    x, full = (torch.tensor(v, dtype=dtype).to(world.device) for v in (rows, [[top]] * 4))
    for collective, expected in [
        (pm.psum, [[*map(sum, columns)]] * 4),
        (pm.pmax, [[*map(max, columns)]] * 4),
        (functools.partial(pm.psum_scatter, dim=0), [[sum(column)] for column in columns]),
    ]:
        actual = by_rank(mesh, functools.partial(collective, axis=axis), x)
        assert (actual.dtype, actual.tolist()) == (dtype, expected)
    means = by_rank(mesh, lambda x: pm.pmean(x, axis), full)
    assert_same(means.cpu(), torch.full((4, 1), float(top)))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@on()
def test_narrow_floats_are_computed_in_wider_ones(world):
    mesh, axis = world.mesh(**SQUARE), ("a", "b")
    x = torch.randint(-2, 3, (4, 4)).float().to(world.device)
    tiny, total = x.to(torch.float8_e4m3fn), x.sum(0).expand(4, 4)

    def send_one_to_each(x):
        counts = torch.ones(4, dtype=torch.int64, device=x.device)
        return pm.ragged_all_to_all(x, counts, axis, capacity=4, hierarchical=True)[0]

    def pull_back(x):
        return vjp(lambda x: pm.pvary(x, axis), torch.zeros(4, dtype=x.dtype, device=x.device))[1](
            x
        )[0]

    for f, values, expected in [
        (lambda x: pm.pmax(x, axis), tiny, x.amax(0).expand(4, 4)),
        (send_one_to_each, tiny, x.T),
        (pull_back, tiny, total),
        (lambda x: pm.psum(x, axis), (x * 1j).chalf(), total * 1j),
        (lambda x: pm.pmean(x, axis), (x * 1j).chalf(), total * 0.25j),
    ]:
        actual = by_rank(mesh, f, values)
        assert actual.dtype == values.dtype
        assert_same(actual.to(expected.dtype), expected)


@on("gloo")
def test_copies_of_packed_bits_are_compared_as_bytes(world):
    x = torch.full((2,), world.rank // 3, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    with pytest.raises(ValueError, match="one has 0 where another has 1"):
        pm.shard_map(lambda: x, world.mesh(**SQUARE), in_specs=(), out_specs=pm.P())()


@on()
def test_a_maximum_keeps_nan_and_shares_the_gradient_of_a_tie(world):
    mesh, axis = world.mesh(**SQUARE), ("a", "b")
    for count in (5, 70_001):  # Large tensors take another route.
        x = torch.randn(4, count).to(world.device)
        x[1:3, 4] = 9.0
        slopes = by_rank(mesh, grad(lambda x: pm.pmax(x, axis).sum()), x)
        winners = x == x.amax(0)
        assert_same(slopes, winners / winners.sum(0))
        x[:, :4].fill_diagonal_(torch.nan)
        assert by_rank(mesh, lambda x: pm.pmax(x, axis)[:4], x).isnan().all()


@on()
def test_a_float16_mean_does_not_overflow(world):
    x = torch.full((4, 1), 60_000.0, dtype=torch.float16, device=world.device)
    assert_same(by_rank(world.mesh(**SQUARE), lambda x: pm.pmean(x, "a"), x), x)


@on()
def test_a_result_never_shares_memory_with_its_input(world):
    x = whole_numbers(world, 4, 4)
    before = x.clone()

    def scribble(x):
        for axis in ("dp", "tp"):
            results = [pm.psum(x, axis), pm.pvary(x, axis), pm.ppermute(x, axis, [(0, 0)])]
            results += [f(x, axis, dim=0) for f in (pm.shard, pm.unshard, pm.all_gather)]
            for y in results:
                y.zero_()
        return x

    assert_same(by_rank(world.mesh(dp=4, tp=1), scribble, x), before)


def messages(world, f, *args, spec=None):
    """How many times this rank communicates while it runs `f`."""
    local = pm.shard_map(f, world.mesh(**SQUARE), in_specs=spec, out_specs=None, local=True)
    local(*args)  # The first call compares its arguments.
    with mock.patch.object(Agreement, "tell", autospec=True, side_effect=Agreement.tell) as call:
        local(*args)
    return sum(each.args[1] != "text" for each in call.call_args_list)  # Those carry no tensor.


@on("gloo", "nccl")
def test_a_batch_and_small_leaves_each_take_one_message(world):
    x = torch.randn(3, 4, 2).to(world.device)
    forward_and_backward = [
        (lambda x: pm.psum(x, "a"), 1, 0),
        (lambda x: pm.pvary(x, "a"), 0, 1),
        (lambda x: pm.pmean(x, "a"), 1, 0),
        (lambda x: pm.pmax(x, "a"), 1, 0),
        (lambda x: pm.shard(x, "a", dim=0), 0, 1),
        (lambda x: pm.unshard(x, "a", dim=0), 1, 0),
        (lambda x: pm.all_gather(x, ("a", "b"), dim=0), 1, 1),
        (lambda x: pm.psum_scatter(x, "a", dim=0), 1, 1),
        (lambda x: pm.all_to_all(x, "a", split_dim=0, concat_dim=1), 1, 1),
        (lambda x: pm.ppermute(x, "a", [(0, 1)]), 1, 1),
        # The counts go first, in a message of their own.
        (lambda x: pm.ragged_all_to_all(x, (x[0][0] > 0).long(), "a")[0], 2, 1),
    ]
    for f, forward, backward in forward_and_backward:

        def loss(xs, f=f):
            return sum(y.square().sum() for y in f(xs))

        def count(g, xs, varies=forward > 0):
            return messages(
                world, lambda xs: g(xs) is None, xs, spec=pm.P(("a", "b") if varies else ())
            )

        assert count(vmap(f), [x]) == count(f, list(x)) == forward
        assert count(vmap(grad(loss)), [x, x, x]) == forward + backward


@on("simulated", "gloo")
def test_errors_name_the_leaf_and_the_numbers(world):
    x = {"ok": torch.zeros(4, 4), "odd": torch.zeros(6, 3)}
    sparse, nested = x["ok"].to_sparse(), torch.nested.as_nested_tensor(x["ok"])
    mistakes = [
        (lambda: pm.psum(x, "tp"), r'psum: there is no axis "tp" in \w+_mesh\(a=2, b=2\)'),
        (lambda: pm.psum(x, ("a", "c")), 'no axis "c"'),
        (lambda: pm.psum(x, ("a", "a")), 'mesh axis "a" is used twice'),
        (lambda: pm.psum(x, ()), "the tuple of axes is empty"),
        (lambda: pm.psum(x, 0), "an axis is a name or a tuple of names, not 0"),
        (lambda: pm.psum([x, 1.0], "a"), r"x\[1\] is a float, not a tensor"),
        (lambda: pm.psum(x["ok"] > 0, "a"), "x is torch.bool, too narrow"),
        (lambda: pm.pmean(x["ok"].view(torch.bits16), "a"), "x is torch.bits16, too narrow"),
        (lambda: pm.pmax(x["ok"] * 1j, "a"), "x is torch.complex64, which has no order"),
        (lambda: pm.pvary(x["ok"].view(torch.int4), "a"), "torch.int4, .* view it as torch.uint8"),
        (lambda: pm.psum(sparse, "a"), r"x has layout torch.sparse_coo, .* to_dense\(\)"),
        (lambda: pm.psum(nested, "a"), "x is a nested tensor; pad it"),
        (
            lambda: pm.shard(x, ("a", "b"), dim=0),
            r'shard: x\["odd"\] has 6 rows, which mesh axis "a" x "b" of size 4 does not divide',
        ),
        (
            lambda: pm.all_to_all(x, "b", split_dim=-1, concat_dim=0),
            r'x\["odd"\] has 3 entries along dimension 1, which mesh axis "b" of size 2',
        ),
        (lambda: pm.unshard(x, "a", dim=2), r'x\["odd"\] has shape \[6, 3\], with no dimension 2'),
        (lambda: pm.ppermute(x, "a", [(0, 2)]), r'\(0, 2\) is outside mesh axis "a" of size 2'),
        (lambda: pm.ppermute(x, "a", [(0, 1), (1, 1)]), r"\(1, 1\) repeats"),
        (lambda: pm.ppermute(x, "a", [(0, 1), (0, 0)]), r"\(0, 0\) repeats"),
    ]
    for mistake, message in mistakes:
        with pytest.raises((TypeError, ValueError), match=message):
            pm.shard_map(mistake, world.mesh(**SQUARE), in_specs=(), out_specs=pm.P())()
    with pytest.raises(RuntimeError, match="psum: axis 'a' is used outside a mesh"):
        pm.psum(x, "a")
