import re
from pathlib import Path

import pytest
import torch

import puremoe as pm

DOCS = Path(__file__).parents[3] / "docs"


def run(page):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)), names)
    return names


def test_the_examples_of_parallelism():
    names = run("parallel.md")
    assert names["state"].count == 1 and names["grads"]["experts"]["up"].any()


def test_the_examples_of_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run("checkpoints.md")
    torch.testing.assert_close(names["shards"]["params"], names["params"], rtol=0, atol=0)


@pytest.mark.transforms
def test_a_bare_axis_name_shards_sequences_and_experts():
    config = pm.MoEConfig(dim=32, hidden=64, num_experts=8, router=pm.TopK(2))
    params, x = pm.init_moe(pm.key(0), config), torch.randn(8, 16, 32)
    sharded = pm.shard_map(
        lambda p, x: pm.moe(p, x, config, axis="ep")[0],
        pm.simulated_mesh(ep=4),
        in_specs=(pm.moe_specs(config, "ep"), pm.P("ep")),
        out_specs=pm.P("ep"),
    )
    torch.testing.assert_close(sharded(params, x), pm.moe(params, x, config)[0])
