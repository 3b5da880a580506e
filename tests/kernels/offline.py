"""Compile what the GPU backend would launch, with no GPU: `python -m tests.kernels.offline 90 227`.

The backend's own Python runs on CPU tensors, and each launch is replaced by a compilation.
"""

import json
import sys

import torch

from puremoe.kernels.gpu import (
    adapters,
    experts,
    fp8,
    matmul,
    means,
    muon,
    packing,
    permute,
    route,
    sketch,
    sort,
    tangents,
)
from puremoe.kernels.gram import SQUARES
from puremoe.kernels.reference.adapters import Adapters
from puremoe.kernels.reference.adapters import Backward as AdaptersBackward
from puremoe.kernels.reference.experts import Backward, Experts
from puremoe.kernels.reference.fp8 import Backward as Fp8Backward
from puremoe.kernels.reference.means import Backward as MeansBackward
from puremoe.kernels.reference.means import Means
from puremoe.kernels.reference.route import Backward as RouteBackward
from puremoe.kernels.reference.route import Route, Rule
from puremoe.kernels.reference.tangents import Curvature, Tangent
from puremoe.kernels.runtime import binaries, nvrtc, runner
from puremoe.kernels.runtime.launch import Kernel
from puremoe.kernels.runtime.program import Buffer, Card
from puremoe.pure.activations.fusing import text_of
from tests.oracle import every_operation

COMPILED, VARIANTS = [], set()


def compiling_runner(program, given, results, device):
    for step in program.launches:
        compile_step(step.kernel, program.card, step)

    def blank(buffer):
        return torch.empty(buffer.shape, dtype=buffer.dtype)

    return lambda *_: blank(results) if isinstance(results, Buffer) else [*map(blank, results)]


def compile_step(kernel, card, step=None):
    if isinstance(kernel, Kernel):
        assert kernel.name.encode() in nvrtc.cubin(kernel.file, kernel.defines, card.capability)
        VARIANTS.add((kernel.file, kernel.defines))
        COMPILED.append((kernel.name, step.options["shared"] if step else 0))
        return
    binary, _ = binaries.fit(step, card)
    assert "atom." not in binary.asm["ptx"]
    COMPILED.append((binary.name, binary.metadata.shared))


def layer(dtype, tokens, dim, hidden, activation="swiglu", biased=False, batch=()):
    x = torch.empty(*batch, tokens, dim, dtype=dtype)
    parts = 2 if callable(activation) or "glu" in activation else 1
    up, (activation, _) = x.new_empty(4, hidden * parts, dim), text_of(activation, x, parts, hidden)
    down, rule = x.new_empty(4, dim, hidden), Rule(2, "softmax", True, 1.0, plans=True)
    choice = Route(rule, x, x.new_empty(4, dim), None, None)
    logits, probs, weights, chosen, *_, targets, sources, offsets = route.forward(choice)
    route.backward(RouteBackward(choice, *[None] * 4, probs, weights, chosen, 0, [True] * 2))
    route.top_k(logits, 2)
    summary = Means(probs, chosen[..., 0] > 0, chosen, chosen > 0)
    mean, _, count, _ = means.forward(summary)
    means.backward(MeansBackward(summary, mean, count, 0, [True]))
    biases = (up[..., 0], down[..., 0]) if biased else (None, None)
    plan = targets, sources, offsets
    a = Experts(x, weights, up, biases[0], down, biases[1], *plan, activation, True)
    y, pre = experts.forward(a)
    experts.backward(Backward(a, y, pre, len(batch), [True, True, True, biased, True, biased]))
    return Backward(a, y, pre, len(batch), [False, False, SQUARES, False, SQUARES, False])


def second_order(b):
    a = b.of
    tangents.tangent(along := Tangent(a, *a[:6], b.pre))
    tangents.curvature(Curvature(along, b.d_y, b.d_y, 0, [x is not None for x in a[:6]]))


def in_fewer_bits(b):
    a, needs = b.of, [x is not None for x in b.of[:6]]
    factors = a.up[:, :8], a.up[..., :8], a.down[:, :8], a.down[..., :8]
    *_, low = adapters.forward(adapted := Adapters(a, *factors, None, None, "", ""))
    adapters.backward(AdaptersBackward(adapted, b.d_y, low, b.pre, 0, [*needs, *[True] * 4]))
    if fp8.fits(a):
        fp8.backward(Fp8Backward(a, b.d_y, *fp8.forward(a)[2:], b.pre, 0, needs))
    codes = torch.empty(1, 32, dtype=torch.uint8)
    for format, dtype in ("fp8", torch.float32), ("mxfp4", torch.uint8), ("int4", a.x.dtype):
        packing.unpack(codes, codes[:, :1].to(dtype), format, a.x.dtype)


def permutations(dtype, width):
    x, indices = torch.empty(4, width, dtype=dtype), torch.zeros(4, 1, dtype=torch.int32)
    sketch.compare(x, sketch.sketch(x), 0.1)
    permute.gather(x, None, indices, indices[:, 0])
    permute.row_dot(x, x, indices, indices[:, 0])


def orthogonalisation(height, width):
    x, factors = torch.zeros(2, height, width, dtype=torch.bfloat16), torch.ones(3)
    muon.momentum(x, x.float(), factors, None, True, x.float(), x)
    muon.orthogonalise(x, factors[0], [3.4445, -4.775, 2.0315] * 5, x.dtype)


if __name__ == "__main__":
    capability = divmod(int(sys.argv[1]), 10)
    card = Card(capability, 2, int(sys.argv[2]) << 10)
    runner.card, runner.Runner = lambda device: card, compiling_runner
    layer(torch.bfloat16, 1, 256, 256)
    first = len(VARIANTS)
    layer(torch.bfloat16, 4096, 256, 256)
    assert len(VARIANTS) == first, "it compiled again"
    layer(torch.float32, 4096, 256, 256, "relu2")
    before = binaries._compile.cache_info().misses, len(VARIANTS)
    for tokens in 1, 17, 100_000:
        layer(torch.bfloat16, tokens, 256, 256)
        layer(torch.float32, tokens, 256, 256, "relu2")
    merged = layer(torch.bfloat16, 16, 256, 256, batch=(3,))
    assert (binaries._compile.cache_info().misses, len(VARIANTS)) == before, "it compiled again"
    for norms in merged, layer(torch.float32, 4096, 256, 256, "relu2"):
        experts.backward(norms)
    experts.backward(layer(torch.bfloat16, 4096, 260, 4100))
    layer(torch.float16, 4096, 264, 4104, "gelu", biased=True)
    neighbours = layer(torch.float16, 16, 7, 5, lambda x: x[:, ::2] * x[:, 1::2], biased=True)
    text = text_of(every_operation, neighbours.pre, 2, 5)[0]
    second_order(neighbours._replace(of=neighbours.of._replace(activation=text)))
    in_fewer_bits(layer(torch.bfloat16, 4096, 256, 256))
    if capability == (9, 0):
        second_order(layer(torch.bfloat16, 4096, 256, 256, every_operation))
    experts.backward(layer(torch.float64, 16, 32, 32, "reglu"))
    for dtype in torch.bfloat16, torch.float16, torch.float32, torch.float64:
        permutations(dtype, 7)
        permutations(dtype, 32)
    rows = torch.empty(512, 256, dtype=torch.bfloat16)
    matmul.grouped_matmul(rows, rows[None, :256], torch.zeros(2, dtype=torch.int32))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    layer(torch.float32, 4096, 256, 256)
    orthogonalisation(8, 16)
    orthogonalisation(3, 5)
    ids = torch.zeros(4, 1, dtype=torch.int64)
    sort.sort(ids, ids == 0, 10_000, 4)
    sort.offsets(ids[:, 0], 4)
    compile_step(Kernel("random.cu", "philox"), card)
    compile_step(Kernel("clear.cu", "clear_unless"), card)
    print(json.dumps(COMPILED))
