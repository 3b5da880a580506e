"""Loading with no `like`, or with one for only a part; lists that change; configs."""

import dataclasses
import enum
from collections import OrderedDict
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import puremoe as pm
from puremoe import P
from puremoe.checkpoint import reading
from puremoe.interop.nn import MoE
from puremoe.pure import tree
from puremoe.pure.routers.steered import Steered
from tests.checkpoint.test_checkpoint import VERSION_1, Pair, shards
from tests.checkpoint.test_manifest import contents_of, rewrite
from tests.ranks import on

CONFIG = pm.MoEConfig(8, 16, 4, pm.TopK(2))


def a_run():
    params = pm.init_moe(pm.key(0), CONFIG)
    state = pm.adamw(0.1).step(params, params, pm.adamw(0.1).init(params))[1]
    return {"params": params, "state": state, "losses": [3.0, 2.5, 2.25]}


def without_its_outline(folder):
    """As earlier versions wrote it."""
    contents = contents_of(folder)
    rewrite(folder, {name: x for name, x in contents.items() if name not in ("nodes", "ties")})


def test_a_tree_comes_back_with_its_containers(tmp_path):
    run = a_run()
    routing = pm.moe(run["params"], torch.randn(5, 8), CONFIG)[1]
    saved = {
        "run": run,
        "ours": (routing, pm.plan(routing), pm.init_loss_scale(), pm.Routing(*routing[:2])),
        "empty": [None, (), [], {}, torch.zeros(0, 3)],
        "keys": {7: 1, "7": 2, None: 3, 0.5: 4, "it's": 5, 'a"]': 6, "é\n": 7},
        "ordered": OrderedDict(z=torch.ones(2).bfloat16(), a=torch.ones(2, dtype=torch.cfloat)),
        "numpy": [np.arange(6).reshape(2, 3), np.float32(1.5)],
        "values": [torch.float16, b"\0", "text", True],
    }
    pm.save(tmp_path, saved)
    loaded = pm.load(tmp_path)
    assert repr(loaded) == repr(saved)  # Types and orders, too.
    assert_close(loaded["run"], run, rtol=0, atol=0)
    assert_close(loaded["ours"], saved["ours"], rtol=0, atol=0)


def test_ties_and_the_mark_of_moved_experts_come_back(tmp_path):
    w, moved = torch.randn(3, 4), pm.move_experts(a_run()["params"], torch.arange(4), CONFIG)
    pm.save(tmp_path, {"a": w, "b": w, "T": w.T, "equal": w.clone(), "moved": moved})
    loaded = pm.load(tmp_path)
    loaded["a"] += 1
    assert loaded["a"] is loaded["b"] and loaded["T"].equal(w.T + 1) and loaded["equal"].equal(w)
    with pytest.raises(ValueError, match="renumbered"):
        pm.moe(loaded["moved"], torch.ones(1, 8), CONFIG, router=pm.Hash(torch.arange(1)))


@dataclasses.dataclass
class Record:
    weight: torch.Tensor


torch.utils._pytree.register_dataclass(Record)


def test_your_own_classes_keep_their_fields_or_need_like(tmp_path):
    x, side = torch.ones(2), enum.Enum("Side", "LEFT").LEFT
    pm.save(tmp_path, saved := {"pair": Pair(x, (1,)), "record": Record(x), "odd": {side: x}})
    with pytest.raises(ValueError, match=r'class of your own at tree\["odd"\]; give it in like'):
        pm.load(tmp_path)
    loaded = pm.load(tmp_path, like={"pair": ..., "record": ..., "odd": saved["odd"]})
    assert loaded["pair"].second == (1,) and loaded["record"].weight.equal(x)


def test_depth_has_a_limit_only_without_like(tmp_path):
    deep = 1
    for _ in range(150):
        deep = {"a": deep}
    pm.save(tmp_path, deep)
    assert pm.load(tmp_path, like=deep) == deep
    with pytest.raises(ValueError, match="nested more than 100 deep"):
        pm.load(tmp_path)


def test_the_first_checkpoints_open_whole(tmp_path):
    loaded = pm.load(VERSION_1)
    assert loaded["name"] == "version 1" and loaded["up"].equal(torch.arange(48.0).view(2, 8, 3))
    assert loaded["state"].first.tolist() == [0, 1, 2, 3] and loaded["state"].second == [3]

    run = a_run()
    routing = pm.moe(run["params"], torch.randn(9, 8), replace(CONFIG, capacity=2))[1]
    pm.save(tmp_path, run | {"routing": routing._replace(chosen=None), "gaps": [1, None]})
    without_its_outline(tmp_path)
    loaded = pm.load(tmp_path)
    assert type(loaded["state"]) is pm.OptimizerState
    assert_close(loaded, run | {"routing": routing, "gaps": [1]}, rtol=0, atol=0)
    part = pm.load(tmp_path, like={"losses": [], "gaps": [0, None]}, partial=True)
    assert part == {"losses": run["losses"], "gaps": [1, None]}


@pytest.mark.parametrize("view", [lambda w: w, torch.t, torch.flatten])
def test_an_old_checkpoint_that_may_have_had_ties_needs_like(view, tmp_path):
    w = torch.randn(3, 4)
    others = {"reordered": w.flip(0), "zeros": [torch.zeros(4), torch.zeros(4)]}
    pm.save(tmp_path, saved := {"a": w, "b": view(w), **others})
    without_its_outline(tmp_path)
    with pytest.raises(ValueError, match=r'tree\["a"\] and tree\["b"\] have the same values'):
        pm.load(tmp_path)
    loaded = pm.load(tmp_path, like={**saved, "reordered": ..., "zeros": ...})
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()
    assert_close(loaded, saved, rtol=0, atol=0)
    part = pm.load(tmp_path, like={"a": ..., "reordered": ...}, partial=True)
    assert_close(part, {"a": w, "reordered": w.flip(0)}, rtol=0, atol=0)


def test_a_module_and_an_optimizer_resume_before_their_first_step(tmp_path):
    def start():
        layer = MoE(None, CONFIG, drop_in=True)
        return layer, pm.interop.optim.AdamW(layer.parameters())

    def step(layer, adam):
        adam.zero_grad()
        layer(torch.eye(8)).sum().backward()
        adam.step()
        return layer.state_dict()

    step(*(old := start()))
    pm.save(tmp_path, [part.state_dict() for part in old])
    for part, state in zip(new := start(), pm.load(tmp_path), strict=True):
        part.load_state_dict(state)
    assert_close(step(*new), step(*old), rtol=0, atol=0)


@pytest.mark.parametrize("given", [True, False])
def test_a_part_is_read_and_no_other_bytes(given, tmp_path):
    pm.save(tmp_path, run := a_run())
    (file,) = shards(tmp_path)
    data = file.read_bytes()
    for x in tree.leaves((run["state"].mu, run["state"].nu)):
        data = data.replace(x.numpy().tobytes(), bytes(x.nbytes))
    file.write_bytes(data)
    like, read = {"params": run["params"] if given else ...}, reading._Snapshot.tensor
    with mock.patch.object(reading._Snapshot, "tensor", autospec=True, side_effect=read) as spy:
        assert_close(pm.load(tmp_path, like=like, partial=True), {"params": run["params"]})
    assert spy.call_count == 3
    with pytest.raises(ValueError, match="is not what was saved"):
        pm.load(tmp_path)
    with pytest.raises(ValueError, match="pass partial=True"):
        pm.load(tmp_path, like=like)
    with pytest.raises(ValueError, match=r'has nothing for like\["weights"\]'):
        pm.load(tmp_path, like={"weights": like["params"]}, partial=True)


@pytest.mark.parametrize("length", [0, 1, 5])
@pytest.mark.parametrize("partial", [False, True])
def test_a_list_takes_the_saved_length(length, partial, tmp_path):
    def history(n):
        log = [{"load": torch.full((4,), i), "evals": [0.5] * i} for i in range(n)]
        return {"losses": [1 / (i + 1) for i in range(n)], "log": log}

    pm.save(tmp_path, history(3))
    assert_close(pm.load(tmp_path, like=history(length), partial=partial), history(3))


def test_a_list_of_layers_must_have_the_saved_length(tmp_path):
    layers = [{"w": torch.randn(2, 2)} for _ in range(3)]
    pm.save(tmp_path, layers)
    assert_close(pm.load(tmp_path, like=layers[:2], partial=True), layers[:2])
    with pytest.raises(ValueError, match=r'like\[2\]\["w"\] is missing'):
        pm.load(tmp_path, like=layers[:2])
    with pytest.raises(ValueError, match=r"has nothing for like\[3\]"):
        pm.load(tmp_path, like=layers * 2, partial=True)


def test_on_a_mesh(tmp_path):
    pm.save(tmp_path / "whole", a_run())
    load_shards("gloo", folder=tmp_path)
    loaded = pm.load(tmp_path / "shards")
    assert_close(loaded["params"], a_run()["params"], rtol=0, atol=0)
    assert loaded["tied"] is loaded["params"]["experts"]["up"] and loaded["config"] == CONFIG


@on("gloo")
def load_shards(world, folder):
    mesh, whole = world.mesh(ep=2, tp=2), a_run()
    own = pm.moe_specs(CONFIG, pm.Parallel("ep", hidden="tp"))
    assert_close(pm.load(folder / "whole", mesh=mesh), whole, rtol=0, atol=0)
    part = pm.load(
        folder / "whole", like={"params": ...}, partial=True, mesh=mesh, specs={"params": own}
    )
    assert_close(part["params"], pm.to_local(whole["params"], mesh, own), rtol=0, atol=0)
    more = {"tied": part["params"]["experts"]["up"], "config": CONFIG}
    pm.save(folder / "shards", part | more, mesh=mesh)
    differs = replace(CONFIG, router=Steered(pm.TopK(2), torch.full((4,), 1.0 * world.rank)))
    with pytest.raises(ValueError, match=r"on rank 0, but .* on rank 1"):
        pm.save(folder / "differs", differs, mesh=mesh, specs=P())


CONFIGS = [
    pm.MoEConfig(
        *(np.int64(8), 16, 4, pm.TopK(2, score="sigmoid", scale=2.5, groups=2, keep_groups=1)),
        *("gelu", pm.Capacity(1.25, priority="score", per_sequence=True)),
        gate=pm.CosineGate(4),
        expert_bias=True,
        shared_hidden=4,
    ),
    replace(CONFIG, router=pm.ReLU(3), budget=1.5, null_experts=1, gate=pm.LinearGate(bias=True)),
    *(
        replace(CONFIG, router=router)
        for router in (pm.Soft(2), pm.Sinkhorn(1), pm.TopP(0.5), pm.ExpertChoice(1.0))
    ),
    replace(CONFIG, router=pm.TokenRounding(2, 2), capacity=3),
    replace(CONFIG, router=pm.Hash(torch.arange(12).view(2, 6), seed=3)),
    replace(CONFIG, router=Steered(pm.TopK(2, scale=torch.tensor(0.1)), torch.arange(4) / 3)),
]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: type(config.router).__name__)
def test_a_layer_runs_from_its_checkpoint_alone(config, tmp_path):
    params, x = pm.init_moe(pm.key(0), config), torch.randn(2, 6, 8)
    pm.save(tmp_path, (params, config))
    for like in None, (params, CONFIG):
        loaded, same = pm.load(tmp_path, like=like)
        assert_close(pm.moe(loaded, x, same), pm.moe(params, x, config), rtol=0, atol=0)
        assert type(same.router) is type(config.router)


class Mine(pm.TopK):
    pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": torch.tanh}, r"\.activation is a builtin_function"),
        ({"activation": pm.Gated(max)}, r"\.activation\.f is a builtin"),
        ({"router": Mine(2)}, r"\.router is a Mine"),
        ({"router": pm.TopK(2, scale=torch.nn.Parameter(torch.ones(())))}, r"\.router\.scale is"),
    ],
)
def test_a_config_with_code_is_refused(change, message, tmp_path):
    pm.save(tmp_path, [CONFIG])
    with pytest.raises(TypeError, match=rf"tree\[0\]{message}.*never code"):
        pm.save(tmp_path, [replace(CONFIG, **change)])
    assert pm.load(tmp_path) == [CONFIG]
