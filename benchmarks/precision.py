"""The layer in fewer bits, beside bfloat16: ``python -m benchmarks.precision [SHAPE ...]``."""

import argparse
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import puremoe as pm
from benchmarks.measuring import LARGE, Problem, Step, milliseconds, print_table
from benchmarks.memory import peak_on_gpu
from puremoe.pure import tree

RANK = 16


def scaled_grouped_products(problem: Problem) -> Step:
    """torch's fp8 on the six products alone: even groups, with nothing to round or transpose."""
    count, width, dim = problem.params["experts"]["up"].shape
    each, hidden = len(problem.x) * problem.k // count, width // 2

    def codes(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(torch.float8_e4m3fn)

    sizes = [(each, dim, width), (each, hidden, dim), (each, dim, hidden), (each, width, dim)]
    products = [
        (codes(count, m, k), codes(count, n, k).mT, *(torch.ones(count, i).cuda() for i in (m, n)))
        for m, k, n in (*sizes, (dim, each, hidden), (width, each, dim))
    ]

    def run() -> None:
        for operands in products:
            torch._scaled_grouped_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=True)

    return run


def fp8_row(problem: Problem) -> dict[str, Any]:
    params, x = tree.map(Tensor.detach, (problem.params, problem.x))
    config = replace(problem.config, precision="fp8")
    steps = {
        "bfloat16": problem.step(problem.puremoe),
        "fp8": problem.step(lambda params, x, _: pm.moe(params, x, config)[0]),
        "`_scaled_grouped_mm` alone": scaled_grouped_products(problem),
    }
    times, fixed = milliseconds(steps, rounds=6), pm.Replay(pm.route(params, x, config).experts)

    def results(config: pm.MoEConfig, dtype: torch.dtype) -> list[Tensor]:
        operands = tree.map(lambda x: x.to(dtype), (params, x))
        y, pull = torch.func.vjp(lambda *a: pm.moe(*a, config, router=fixed)[0], *operands)
        return tree.leaves((y, pull(problem.dy.to(dtype))))

    pairs = zip(results(config, x.dtype), results(problem.config, torch.float32), strict=True)
    cosine = min(F.cosine_similarity(a.float().flatten(), b.flatten(), 0) for a, b in pairs)
    speed = times["bfloat16"] / times["fp8"]
    return {**times, "Times as fast": speed, "Least cosine": f"{cosine:.4f}"}


def frozen_steps(problem: Problem) -> dict[str, Step]:
    """Each gives the gradients of the tokens, the router and any adapters."""
    plain = tree.map(Tensor.detach, problem.params["experts"])

    def adapted(experts: Any) -> Any:
        made = {name: pm.lora(pm.key(0), weight, RANK) for name, weight in experts.items()}
        return {
            name: pm.Adapted(base, a.requires_grad_(), torch.randn_like(b).div_(8).requires_grad_())
            for name, (base, a, b) in made.items()
        }

    def step(experts: Any) -> Step:
        params = {**problem.params, "experts": experts}
        leaves = [x for x in tree.leaves((params, problem.x)) if x.requires_grad]
        return lambda: torch.autograd.grad(
            problem.puremoe(params, problem.x, 0), leaves, problem.dy
        )

    packed = {x: {name: pm.quantize(w, x) for name, w in plain.items()} for x in ("mxfp4", "int4")}
    kinds = {"bfloat16": plain, **packed, "LoRA": adapted(plain)}
    return {name: step(experts) for name, experts in kinds.items()}


def frozen_row(problem: Problem) -> dict[str, Any]:
    steps = frozen_steps(problem)
    times = milliseconds(steps, rounds=4)
    plain = times.pop("bfloat16")
    weights = sum(x.nbytes for x in problem.params["experts"].values())
    added = (peak_on_gpu(steps["mxfp4"]) - peak_on_gpu(steps["bfloat16"])) / weights
    ratios = {name: ms / plain for name, ms in times.items()}
    return {"Frozen bfloat16, ms": plain, **ratios, "Added peak, in layers' weights": added}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=LARGE)
    names = parser.parse_args().shapes
    for row in fp8_row, frozen_row:
        print_table({"Shape": name, **row(Problem(LARGE[name]))} for name in names)


if __name__ == "__main__":
    main()
