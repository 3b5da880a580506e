"""The transform matrix in 16 bits, at a size for each of the kernels that float64 never reaches."""

import pytest
import torch
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile

import puremoe as pm
from tests import matrix
from tests.helpers import poison_memory, relative_errors

TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 8e-2}  # Ten times the dtype's epsilon.

# Tokens, width, hidden units, experts, and whether the experts have biases.
SIZES = {
    "large": (4200, 1024, 264, 5, False),
    "biases": (400, 264, 136, 5, True),
    "small": (400, 264, 136, 5, False),
    "short": (40, 264, 136, 5, False),
    "thin": (5, 520, 136, 16, False),
}
UNBATCHED_REVERSE = {"backward", "double_backward", "checkpoint", "grad", "grad_of_each", "vjp"}
UNBATCHED_REVERSE |= {"second_order", "third_order", "compile"}
SHARING_WEIGHTS = {"jacrev", "hessian", "vmap", "vmap_of_grad", "grad_of_vmap_of_grad"}
SHARING_WEIGHTS |= {"compile_vmap_of_grad"}


def problem(size, dtype):
    """The layer and its oracle. Both take float64 of unit scale, as the matrix's directions are."""
    tokens, dim, hidden, count, has_bias = SIZES[size]
    config = pm.MoEConfig(dim, hidden, count, pm.TopK(2), expert_bias=has_bias)
    params = pm.init_moe(pm.key(0), config, dtype=torch.float64, device="cuda")
    x = torch.empty(tokens, dim, dtype=torch.float64, device="cuda")

    def scaled(params):
        return matrix.tree_map(lambda p: p * p.shape[-1] ** -0.5, params)

    def layer(params, x):
        params, x = matrix.tree_map(lambda x: x.to(dtype), (scaled(params), x))
        return pm.moe(params, x, config)[0].double() / 8

    def every_expert_on_every_token(params, x):
        params = scaled(params)
        gate, experts = params["router"]["weight"], params["experts"]
        chosen = (x.to(dtype).double() @ gate.to(dtype).double().T).topk(2).indices
        is_chosen = F.one_hot(chosen, count).any(1)
        shares = (x @ gate.T).where(is_chosen, -torch.inf).softmax(-1)
        pre = torch.einsum("td,ehd->teh", x, experts["up"]) + experts.get("up_bias", 0)
        opening, value = pre.chunk(2, -1)
        y = torch.einsum("teh,edh->ted", F.silu(opening) * value, experts["down"])
        return ((y + experts.get("down_bias", 0)) * shares[..., None]).sum(1) / 8

    return layer, every_expert_on_every_token, *matrix.like((params, x), 99)


def kernels_to_expect(size, transform):
    if size == "thin":
        return {"thin_product"}
    gate = {"gate_logits", "gate_gradient", "gate_input_gradient"}
    has_gate = size in ("small", "short") and transform in UNBATCHED_REVERSE
    is_merged = size == "short" and transform in SHARING_WEIGHTS
    return {"product", *(gate if has_gate else ()), *(["merge_rows"] if is_merged else [])}


@pytest.mark.gpu
@matrix.each_transform
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("size", SIZES)
def test_layer_in_16_bits(size, dtype, transform, monkeypatch):
    monkeypatch.setenv("PUREMOE_BACKEND", "cuda")
    args = problem(size, dtype)
    poison_memory("cuda")
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        actual, expected = map(matrix.tree_leaves, matrix.TRANSFORMS[transform](*args))
    assert max(relative_errors(actual, expected)) < TOLERANCE[dtype]
    if torch.cuda.get_device_capability() == (9, 0):
        assert kernels_to_expect(size, transform) <= {event.name for event in trace.events()}
