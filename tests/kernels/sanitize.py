"""Launch every GPU kernel on awkward sizes, for `make sanitize`."""

import torch
from torch.func import grad, jvp, vmap

import puremoe as pm
from puremoe.kernels.runtime import runner

runner._SMALL_BYTES = -1  # Give every buffer an allocation, and so bounds, of its own.


def layer(tokens, dim, hidden, dtype, **options):
    config = pm.MoEConfig(dim, hidden, 5, **{"router": pm.TopK(2), **options})
    params = pm.init_moe(pm.key(0), config, dtype=dtype, device="cuda")
    x = torch.randn(2, tokens, dim, dtype=dtype, device="cuda")
    wild = torch.randint(-2, 9, (tokens, 2), device="cuda")
    wild[:, 1] <<= 31
    bias = torch.zeros(5, device="cuda")

    def partly_dropped(logits, **_):
        return pm.Routing(wild, logits[:, :2], (wild >= 0) & (wild < 5), logits)

    def loss(params, x, router=None):
        y, routing = pm.moe(params, x, config, router=router, mask=x[..., 0] > -1, bias=bias)
        return y.float().square().mean() + pm.balance_loss(routing) + pm.z_loss(routing)

    grads, _ = grad(loss, (0, 1))(params, x)
    vmap(grad(loss), (None, 0))(params, x)
    vmap(grad(lambda *args: loss(*args, partly_dropped), (0, 1)), (None, 0))(params, x)
    grad(lambda x: pm.remat(torch.sin)(x).sum())(x)
    grad(lambda x: pm.remat(lambda x: x.flatten()[1:])(x).sum())(x)
    jvp(grad(loss, (0, 1)), (params, x), (params, x))
    pm.per_example_grad_norms(loss, params, x)
    optimizer = pm.adamw(1e-3, max_grad_norm=1.0)
    optimizer.step(params, grads, optimizer.init(params))
    optimizer = pm.adamw(1e-3, state_dtype=dtype)
    state = optimizer.init(params)
    for _ in range(2):
        optimizer.step(params, grads, state, donate=True)
    print(tokens, dim, hidden, dtype, options, flush=True)


def muon(*shapes):
    params = [torch.randn(shape, device="cuda") for shape in shapes]
    optimizer = pm.muon(1e-3, skip_nonfinite=True)
    optimizer.step(params, [p.sin() for p in params], optimizer.init(params), donate=True)


def stand_ins(tokens, dim, hidden, dtype, format):
    config = pm.MoEConfig(dim, hidden, 5, pm.TopK(2))
    params = pm.init_moe(pm.key(0), config, dtype=dtype, device="cuda")
    for name, weight in params["experts"].items():
        params["experts"][name] = pm.lora(pm.key(0), pm.quantize(weight, format), 5, dtype=dtype)
    x = torch.randn(tokens, dim, dtype=dtype, device="cuda")
    pm.value_and_grad(lambda *args: pm.moe(*args, config)[0].sum(), argnums=(0, 1))(params, x)


class Alternating(pm.Gated):
    def __call__(self, pre):
        return self.f(pre[:, 0::2], pre[:, 1::2])


if __name__ == "__main__":
    layer(333, 272, 144, torch.bfloat16, precision="fp8", capacity=150, expert_bias=True)
    layer(9, 2320, 16, torch.bfloat16, precision="fp8")
    layer(201, 72, 136, torch.bfloat16, activation=Alternating(torch.mul))
    stand_ins(333, 288, 96, torch.bfloat16, "mxfp4")
    stand_ins(37, 40, 24, torch.float32, "fp8")
    layer(601, 272, 272, torch.bfloat16)
    layer(333, 272, 1104, torch.bfloat16, capacity=150, expert_bias=True)
    layer(5, 1096, 264, torch.bfloat16, expert_bias=True)
    layer(100, 72, 136, torch.bfloat16, capacity=30)
    layer(3, 72, 24, torch.float16, activation="relu")
    layer(37, 72, 24, torch.float16, router=pm.TopK(2, score="sigmoid", groups=5, keep_groups=3))
    layer(70, 72, 4104, torch.float16)
    layer(201, 140, 133, torch.bfloat16, expert_bias=True)
    layer(9, 7, 5, torch.float64, weighting="before", capacity=3)
    layer(9, 7, 5, torch.float64, activation=torch.tanh)
    muon((3, 8, 24), (2, 264, 520), (2, 520, 392), (3, 7, 5))
    rows = torch.randn(12, 7, dtype=torch.float64, device="cuda")
    pm.grouped_matmul(rows, rows[:10].view(2, 5, 7), torch.tensor([9, 2], device="cuda"))
    torch.cuda.synchronize()
    print("done")
