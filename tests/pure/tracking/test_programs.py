"""Random programs, with random specs and no `pvary`, equal the same programs on one device."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
from torch.func import grad_and_value
from torch.testing import assert_close

import puremoe as pm
from puremoe import P
from puremoe.pure.tracking import eager
from tests.matrix import compiled
from tests.ranks import on

ROWS, WIDTH = 8, 8
CONFIG = pm.MoEConfig(WIDTH, 4, 4, pm.TopK(2))
ADAM = pm.adamw(0.1, eps=0.1, max_grad_norm=0.01)


class Program:
    """Steps on an activation `[ROWS, WIDTH]`, whose rows and columns may each be cut.

    A step is a pair of functions of `(params, h)`: for one device, and for a rank.
    """

    def __init__(self, seed, axes):
        self.random, self.axes = random.Random(seed), axes
        self.generator = torch.Generator().manual_seed(seed)
        self.params, self.specs, self.steps, self.losses = {}, {}, [], []
        self.rows = self.some(axes)
        self.columns = self.some(self.free(self.rows))
        self.x, self.x_spec = self.draw(ROWS, WIDTH), self.spec()
        kinds = [self.product, self.product, self.scale, self.in_place, self.centre, self.reshard]
        for _ in range(5):
            self.random.choice([*kinds, self.layer])()
        self.product()

    def draw(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def some(self, axes):
        return tuple(self.random.sample(axes, self.random.randint(0, len(axes))))

    def free(self, taken):
        return [axis for axis in self.axes if axis not in taken]

    def spec(self):
        return P(self.rows, self.columns)

    def add(self, value, spec):
        name = f"p{len(self.params)}"
        self.params[name], self.specs[name] = value, spec
        return name

    def product(self):
        inner, self.columns = self.columns, self.some(self.free(self.rows + self.columns))
        w = self.add(self.draw(WIDTH, WIDTH) / 2, P(inner, self.columns))
        self.steps.append(
            (lambda p, h: (h @ p[w]).tanh(), lambda p, h: total(h @ p[w], inner).tanh())
        )

    def scale(self):
        gain, bias = self.add(self.draw(WIDTH), P(self.columns)), self.add(self.draw(), P())
        self.steps.append((lambda p, h: torch.addcmul(p[bias], h, p[gain].sin()) + p[bias],) * 2)

    def in_place(self):
        gain = self.add(self.draw(), P())
        self.steps.append((lambda p, h: h.clone().mul_(p[gain]).add_(h).cos(),) * 2)

    def centre(self):
        rows = self.rows
        self.steps.append(
            (lambda p, h: h - h.mean(0) / 2, lambda p, h: h - total(h.sum(0), rows) / (2 * ROWS))
        )

    def reshard(self, rows=None):
        source, self.rows = self.spec(), self.some(self.axes) if rows is None else rows
        self.columns = self.some(self.free(self.rows)) if rows is None else ()
        move = partial(pm.reshard, source=source, target=self.spec())
        self.steps.append((lambda p, h: h, lambda p, h: move(h)))

    def layer(self):
        self.reshard(self.some(self.axes) or (self.axes[0],))
        roles = [self.random.choice(["experts", "hidden", "data"]) for _ in self.rows]
        layout = {role: tuple(a for a, r in zip(self.rows, roles) if r == role) for role in roles}  # noqa: B905
        axis = pm.Parallel(**layout)
        layer = pm.init_moe(pm.key(len(self.params)), CONFIG, dtype=torch.float64)
        name = self.add(layer, pm.moe_specs(CONFIG, axis))

        def run(p, h, **where):
            y, routing = pm.moe(p[name], h, CONFIG, **where)
            return h + y * pm.balance_loss(routing) + pm.z_loss(routing) / 10

        self.steps.append((run, partial(run, axis=axis)))

    def loss(self, on_a_rank, params, h):
        for step in self.steps:
            h = step[on_a_rank](params, h)
        return total(h.sin().sum(), (self.rows + self.columns) * on_a_rank)

    def train(self, on_a_rank, params, x):
        grads, value = grad_and_value(partial(self.loss, on_a_rank), (0, 1))(params, x)
        return value, grads, ADAM.step(params, grads[0], ADAM.init(params))[0]

    def check(self, mesh, wrap=lambda f: f):
        both = self.specs, self.x_spec
        out_specs = P(), both, self.specs
        mapped = pm.shard_map(partial(self.train, 1), mesh, in_specs=both, out_specs=out_specs)
        expected = self.train(0, self.params, self.x)
        assert pm.global_norm(expected[1][0]) > 0.01, "nothing is clipped"
        assert_close(wrap(mapped)(self.params, self.x), expected, rtol=1e-8, atol=1e-10)


def total(x, axes):
    return pm.psum(x, axes) if axes else x


def mesh_for(world, axes):
    return world.mesh(**dict.fromkeys(axes, 4 // len(axes)))


@pytest.mark.parametrize("axes", ["a", "ab"])
@on("simulated", "gloo")
def test_a_random_program_equals_one_device(world, axes):
    for seed in range(12):
        Program(seed, list(axes)).check(mesh_for(world, axes))


@pytest.mark.slow
@on("simulated", "gloo", ranks=2)
def test_so_it_does_when_compiled(world):
    axes = {"a": 2} if world.real else {"a": 2, "b": 2}
    Program(5, list(axes)).check(world.mesh(**axes), compiled)


@on("simulated", "gloo")
def test_it_fails_when_nothing_is_lifted(world):
    failures = 0
    with mock.patch.object(eager, "may_get_gradient", return_value=False):
        for seed in range(6):
            try:
                Program(seed, ["a", "b"]).check(mesh_for(world, "ab"))
            except (AssertionError, ValueError):
                failures += 1
    assert failures >= 5
