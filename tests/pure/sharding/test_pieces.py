from functools import partial
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import puremoe as pm
from puremoe import P
from puremoe.kernels.reference import random
from tests import matrix
from tests.helpers import randn
from tests.ranks import on

assert_equal = partial(assert_close, rtol=0, atol=0)

# Runs that fill Philox's blocks, that straddle them, and that are shorter than one.
CUTS = [
    ((8, 12), P("a")),
    ((6, 70), P("b", "a")),
    ((5, 4, 3), P(None, ("b", "a"))),
    ((3, 4), P(None, ("a", "b"))),
    ((2, 12, 5), P("a", "b", parts={1: 3})),
    ((8, 6), P("a", "b", parts={0: 2})),
    ((0, 4), P(None, "a")),
    ((3,), P()),
]


def draws(key, shape):
    floats = torch.float64, torch.float32, torch.bfloat16
    return [
        *[f(key, shape, dtype=dtype) for f in (pm.normal, pm.uniform) for dtype in floats],
        pm.bernoulli(key, 0.3, shape),
        pm.randint(key, shape, -5, 99),
    ]


@on()
def test_pieces_have_the_bits_of_the_whole(world):
    mesh, key = world.mesh(a=2, b=2), pm.key(3, device=world.device)

    def mine(key):
        return [draws(key, pm.piece_of(*cut)) for cut in CUTS]

    mapped = pm.shard_map(mine, mesh, in_specs=P(), out_specs=[spec for _, spec in CUTS])
    assert_equal(mapped(key), [draws(key, shape) for shape, _ in CUTS])


@pytest.mark.transforms
def test_pieces_are_drawn_under_vmap_and_compiled():
    def mine(key):
        return pm.normal(key, pm.piece_of((3, 6), P(None, "a")))

    mapped = pm.shard_map(mine, pm.simulated_mesh(a=2), in_specs=P(), out_specs=P(None, "a"))
    keys = pm.split(pm.key(0), 2)
    expected = torch.stack([pm.normal(key, (3, 6)) for key in keys])
    assert_equal(torch.vmap(mapped)(keys), expected)
    assert_equal(matrix.compiled(mapped)(keys[0]), expected[0])


@matrix.each_transform_compiled_alone
@pytest.mark.covers("`piece_of`: noise that is drawn in shards")
def test_noise_in_pieces_under_transforms(transform):
    key, shape, spec = pm.key(0), (3, 8), P(None, "a", parts={1: 2})

    def noisy(mean, spread, shape):
        return (mean + spread * pm.normal(key, shape, dtype=mean.dtype)).tanh()

    mapped = pm.shard_map(
        lambda mean, spread: noisy(mean, spread, pm.piece_of(shape, spec)),
        pm.simulated_mesh(a=2),
        in_specs=(spec, P()),
        out_specs=spec,
    )
    matrix.check(transform, mapped, partial(noisy, shape=shape), randn(3, 8), randn(3, 1))


@on()
def test_a_layer_is_born_with_one_devices_bits(world):
    mesh, key = world.mesh(a=2, b=2), pm.key(3, device=world.device)
    extras = {"expert_bias": True, "shared_hidden": 6, "shared_gate": True}
    config = pm.MoEConfig(6, 10, 4, pm.TopK(2), gate=pm.CosineGate(3), **extras)
    shapes = pm.init_moe(key, config, device="meta")
    split = pm.moe_specs(config, pm.Parallel("a", hidden="b"))
    for specs in split, pm.shard_specs(shapes, mesh, ("a", "b"), specs=split):
        init = partial(pm.init_moe, config=config, dtype=torch.bfloat16)
        born = pm.shard_map(partial(init, specs=specs), mesh, in_specs=P(), out_specs=specs)
        assert_equal(born(key), init(key))


@on("gloo")
def test_a_rank_draws_only_its_own_part(world):
    mesh, config = world.mesh(a=2, b=2), pm.MoEConfig(64, 64, 4, pm.TopK(2))
    specs = pm.moe_specs(config, pm.Parallel("a", hidden="b"))
    init = partial(pm.init_moe, config=config, specs=specs)
    with mock.patch.object(random, "_rounds", wraps=random._rounds) as rounds:
        pm.shard_map(init, mesh, in_specs=P(), out_specs=specs, local=True)(pm.key(0))
    drawn = 4 * sum(call.args[1].numel() for call in rounds.call_args_list)
    assert 0.25 < drawn / (4 * 3 * 64 * 64) < 0.26


def test_a_piece_that_cannot_be_is_refused():
    def piece(*cut):
        mesh = pm.simulated_mesh(a=2)
        return pm.shard_map(lambda: pm.piece_of(*cut), mesh, in_specs=(), out_specs=P())()

    with pytest.raises(ValueError, match='has 3 rows, which mesh axis "a" of size 2 does not'):
        piece((3, 4), P("a"))
    with pytest.raises(ValueError, match=r"cannot describe a value of shape \[4\]"):
        piece((4,), P(None, "a"))
    with pytest.raises(RuntimeError, match="outside a mesh"):
        pm.piece_of((4,), P("a"))
