"""Per-example norms: exact for any model, and without the gradients that can be done without."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map

import puremoe as pm
from puremoe.transforms import squares
from tests import matrix, oracle
from tests.helpers import exact, poison_memory, randn, random_params

close = torch.testing.assert_close


@pytest.fixture
def formed(monkeypatch):
    """The shapes of the gradients that were formed."""
    shapes, reduce = set(), squares.of_gradient
    monkeypatch.setattr(squares, "of_gradient", lambda g: shapes.add((*g.shape,)) or reduce(g))
    return shapes


def looped(loss, params, *batch):
    def norm(*example):
        grads = matrix.autograd(lambda p: loss(p, *example), params)
        return torch.cat([g.flatten() for g in tree_leaves(grads)]).norm()

    return torch.stack([norm(*example) for example in zip(*batch, strict=True)])


class Doubling(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(w):
        return 2 * w

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.variable = output.shape  # As a leaf's node has.

    @staticmethod
    def backward(ctx, g):
        return 2 * g


def hooked(w):
    w = w.T
    w.register_hook(lambda g: g.tril())
    return w


# Each takes `w [12, 10]`, `x [3, 10]` and `ids [2]`.
ONCE = {
    "linear": lambda w, x, ids: F.linear(x, w),
    "with a bias": lambda w, x, ids: F.linear(x, w, x.new_ones(12)),
    "leading axes": lambda w, x, ids: F.linear(x[None, :, None], w),
    "a vector": lambda w, x, ids: F.linear(x[0], w),
    "on the left": lambda w, x, ids: w @ x.T,
    "with a vector on the right": lambda w, x, ids: w @ x[0],
    "einsum": lambda w, x, ids: torch.einsum("ti,oi->to", x, w),
    "reshaped": lambda w, x, ids: x @ w.view(10, 12),
    "by heads": lambda w, x, ids: x[:2, None] @ w.view(2, 6, 10).mT,
    "under vmap": lambda w, x, ids: torch.vmap(lambda row: F.linear(row, w))(x),
    "under remat": lambda w, x, ids: pm.remat(pm.remat(F.linear))(x, w),
    "then in place": lambda w, x, ids: F.linear(x, w).mul_(2),
    "embedding": lambda w, x, ids: F.embedding(ids % 12, w) * x[:2],
    "padding": lambda w, x, ids: F.embedding(ids % 12, w, padding_idx=-1) * x[:2],
    "indexing": lambda w, x, ids: w[ids] * x[:2],
}
OTHERWISE = {
    "twice": lambda w, x, ids: F.linear(x, w) @ w,
    "twice through one view": lambda w, x, ids: (x @ (v := w.T)) * (x.cos() @ v),
    "with a penalty": lambda w, x, ids: F.linear(x, w) + w.square().sum(),
    "tied": lambda w, x, ids: F.linear(w[ids], w),
    "scaled": lambda w, x, ids: F.linear(x, 2 * w),
    "sliced": lambda w, x, ids: F.linear(x, w[:11]),
    "broadcast": lambda w, x, ids: torch.bmm(x[:, None], w.T.expand(3, 10, 12)),
    "alpha": lambda w, x, ids: torch.addmm(x.new_ones(12), x, w.T, alpha=3),
    "by frequency": lambda w, x, ids: F.embedding(ids * 0, w, scale_grad_by_freq=True) * x[:2],
    "columns": lambda w, x, ids: w[:, ids % 10] * x[0, 0],
    "many rows": lambda w, x, ids: F.linear(x.repeat(3, 1), w),
    "complex": lambda w, x, ids: (x * 1j @ w.T.to(torch.complex128)).exp().real,
    "own function": lambda w, x, ids: F.linear(x, w) + F.linear(x, Doubling.apply(w)),
    "hook": lambda w, x, ids: x @ hooked(w),
    "twice under remat": lambda w, x, ids: pm.remat(lambda w, x: F.linear(x, w) @ w)(w, x),
}


@pytest.mark.parametrize("use", [*ONCE, *OTHERWISE])
def test_uses_of_a_weight(use, formed):
    f = {**ONCE, **OTHERWISE}[use]
    ids = torch.tensor([[3, 3], [-1, 11], [0, 5], [11, 2]])
    w, x = 0.3 * randn(12, 10), randn(4, 3, 10)
    loss = matrix.scalar(f)
    # Under vmap, torch counts the frequencies over the whole batch, unless each has its own call.
    norms = pm.per_example_grad_norms(loss, w, x, ids, chunk_size=1 if "freq" in use else None)
    close(norms, looped(loss, w, x, ids))
    assert formed == ({(12, 10)} if use in OTHERWISE else set())


def test_a_stack_of_torchs_layers(formed):
    def loss(params, ids):
        x = params["table"][ids]
        for w in params["layers"]:
            x = F.linear(x, w).tanh()
        return (F.linear(x, params["left"] @ params["right"]) * params["gain"]).sin().sum()

    params = {"table": randn(20, 16), "layers": [*randn(3, 16, 16).div(4).clone()]}
    params |= {"left": randn(12, 16), "right": randn(16, 16), "gain": randn(12)}
    ids = torch.randint(20, (4, 3))
    close(pm.per_example_grad_norms(loss, params, ids), looped(loss, params, ids))
    assert formed == {(12,), (12, 16), (16, 16)}  # The product of two weights has many rows.


LAYERS = {
    "plain": {},
    "biases": {"expert_bias": True},
    "capacity": {"capacity": 2},
    "nothing kept": {"capacity": 0},
    "not gated": {"activation": "gelu"},
    "own activation": {"activation": torch.tanh},
    "weighting before": {"weighting": "before"},
    "shared experts": {"shared_hidden": 20},
    "varying k": {"router": pm.TopP(0.6)},
}


@pytest.mark.parametrize("options", LAYERS)
def test_the_layer(options, formed, device):
    config = pm.MoEConfig(20, 24, 8, **{"router": pm.TopK(2), **LAYERS[options]})
    params, x = random_params(config, device), randn(3, 4, 20, device=device)
    mask = torch.arange(12, device=device).view(3, 4) % 5 != 0

    def loss(params, x, mask):
        y, routing = pm.moe(params, x.where(mask[:, None], torch.nan), config, mask=mask)
        return (y + 0.3).sin().sum() + pm.z_loss(routing)

    close(pm.per_example_grad_norms(loss, params, x, mask), looped(loss, params, x, mask))
    assert formed == ({(8, 20), (8, 48)} if options == "biases" else set())


@pytest.mark.parametrize("activation", ["swiglu", torch.tanh], ids=["fused", "unfused"])
def test_a_group_of_several_tiles(activation, backend, formed):
    """Every token takes one expert, though the groups are short on average."""
    config = pm.MoEConfig(24, 18, 9, pm.TopK(1), activation)
    params, x = random_params(config, backend), randn(2, 70, 24, device=backend)
    routing = pm.Routing(x.new_full((70, 1), 4, dtype=torch.int64), x.new_ones(70, 1))
    loss = matrix.scalar(lambda p, x: pm.apply_experts({"experts": p}, x, routing, config))
    poison_memory(backend)
    norms = pm.per_example_grad_norms(loss, params["experts"], x)
    assert not formed

    def dense(p, x):
        pre = x @ p["up"][4].T
        hidden = pre.tanh() if activation is torch.tanh else F.silu(pre[:, :18]) * pre[:, 18:]
        return hidden @ p["down"][4].T

    close(exact(norms), looped(matrix.scalar(dense), *exact((params["experts"], x))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("device", "tokens"),
    [("cpu", 5), *(pytest.param("cuda", tokens, marks=pytest.mark.gpu) for tokens in (5, 160))],
)
def test_dtypes(dtype, tokens, device, formed):
    """On Hopper, short groups are merged across the examples."""
    config = pm.MoEConfig(256, 256, 4, pm.TopK(2))
    params, x = random_params(config, device, dtype), randn(3, tokens, 256).to(device, dtype)
    chosen = pm.moe(params, x, config)[1].experts
    loss = matrix.scalar(lambda p, x: pm.moe(p, x, config)[0].float())
    truth = matrix.scalar(lambda p, x, chosen: oracle.layer(p, x, 2, chosen=chosen))
    norms, expected = pm.per_example_grad_norms(loss, params, x), exact((params, x))
    close(
        exact(norms),
        looped(truth, *expected, chosen.cpu()).detach(),
        rtol=max(torch.finfo(dtype).eps, 1e-5),
        atol=0,
    )
    assert formed == {(4, 256)}


def test_autocast_does_not_round_the_sums(formed):
    w, x = randn(40, 40, dtype=torch.float32), randn(3, 4, 40).bfloat16().float()
    with torch.autocast("cpu"):
        norms = pm.per_example_grad_norms(lambda w, x: F.linear(x, w).float().sum(), w, x)
    close(norms, x.sum(1).norm(dim=1) * 40**0.5)
    assert not formed


def test_weights_that_several_groups_share(formed):
    config = pm.MoEConfig(12, 12, 4, pm.TopK(2))
    params, x = random_params(config), randn(3, 2, 2, 12)
    loss = matrix.scalar(torch.vmap(lambda p, x: pm.moe(p, x, config)[0], (None, 0)))
    truth = matrix.scalar(lambda p, x: oracle.layer(p, x.flatten(0, 1), 2))
    close(pm.per_example_grad_norms(loss, params, x), looped(truth, params, x))
    assert len(formed) == 3


@pytest.mark.parametrize("name", ["Mixtral", "GptOss"])
def test_the_transformers_backend(name, formed):
    transformers = pytest.importorskip("transformers")
    pm.interop.transformers.register()
    sizes = {"hidden_size": 16, "intermediate_size": 20, "vocab_size": 24, "head_dim": 8}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    counts |= {"num_local_experts": 12, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, **counts, initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    weights, tokens = (
        tree_map(torch.detach, dict(model.named_parameters())),
        torch.randint(24, (3, 4)),
    )

    def loss(weights, tokens):
        logits = torch.func.functional_call(model, weights, tokens[None, :-1]).logits
        return F.cross_entropy(logits[0], tokens[1:])

    model.set_experts_implementation("eager")
    expected = looped(loss, weights, tokens).detach()
    model.set_experts_implementation("puremoe")
    close(pm.per_example_grad_norms(loss, weights, tokens), expected)
    assert formed <= {(16,), (12,), (2,), (12, 16), (12, 40)}  # Gains, sinks and biases.


def test_chunks_grow_once_no_gradient_is_formed():
    chunks = []

    def loss(w, x):
        chunks.append(len(torch.func.debug_unwrap(x)))
        return (w @ x).sum()

    x = torch.randn(2000, 512)
    close(pm.per_example_grad_norms(loss, torch.ones(512, 512), x), x.norm(dim=1) * 512**0.5)
    assert chunks == [1, 766, 766, 467]  # An example makes 513 values, and there is room for more.


CASES = [x for x in matrix.TRANSFORMS if x != "checkpoint" and not x.startswith("compile")]


@pytest.mark.transforms
@pytest.mark.parametrize("transform", CASES)  # Compiled code forms the gradients.
@pytest.mark.covers("Transform: `per_example_grad_norms` of `moe`, `linear` and `embedding`")
def test_under_transforms(transform):
    config, ids = pm.MoEConfig(5, 5, 4, pm.TopK(2)), torch.tensor([[1, 1], [0, 2]])

    def model(layer):
        def loss(params, x, ids):
            return layer(
                params["moe"], F.linear(x + F.embedding(ids, params["table"]), params["w"])
            )

        return matrix.scalar(loss)

    ours, truth = model(lambda *a: pm.moe(*a, config)[0]), model(lambda *a: oracle.layer(*a, 2))
    matrix.check(
        transform,
        lambda params, x: pm.per_example_grad_norms(ours, params, x, ids),
        lambda params, x: looped(truth, tree_map(lambda p: p + 0, params), x, ids),
        {"moe": random_params(config), "table": randn(4, 5), "w": 0.5 * randn(5, 5)},
        randn(2, 2, 5),
    )
