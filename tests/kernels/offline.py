"""Compile what the GPU backend would launch, with no GPU: `python -m tests.kernels.offline 90 227`.

The backend's own Python runs on CPU tensors, and each launch is replaced by a compilation.
"""

import json
import sys

import torch

from puremoe.kernels.gpu import experts, layer, matmul, permute, routing, sketch
from puremoe.kernels.runtime import binaries, nvrtc, runner
from puremoe.kernels.runtime.launch import Kernel
from puremoe.kernels.runtime.program import Buffer, Card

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


def in_parts(dtype, tokens, dim, hidden, activation="swiglu", biased=False):
    x, weights = torch.empty(tokens, dim, dtype=dtype), torch.empty(tokens, 2, dtype=dtype)
    weights = weights if dtype == torch.float64 else weights.float()
    up = x.new_empty(4, hidden * (2 if "glu" in activation else 1), dim)
    chosen = routing.top_k(weights.new_empty(tokens, 4), 2)
    plan = routing.sort(chosen, chosen > 0, 4, 2 * tokens)
    probs = routing.route(weights.new_empty(tokens, 4), 2, True)[0]
    routing.logits_gradient(None, None, weights, probs, weights, chosen, True, dtype)
    operands = x, weights, up, up[..., 0] if biased else None, x.new_empty(4, dim, hidden), *plan
    y, pre = experts.forward(*operands, activation, True)
    experts.backward(y, *operands, pre, activation, 0, [True, True, True, biased, True])


def small_layer(tokens):
    shapes = (4, 512, 256), (4, 256, 256), (4, 256), (tokens, 256)
    operands = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
    y, _, probs, weights, chosen, _, *saved = layer.forward(*operands, 2, True, "swiglu", True)
    residuals = probs, weights, chosen, *saved
    layer.backward(*operands, y, None, None, None, *residuals, True, "swiglu", 0, [True] * 4)


def per_example(tokens):
    shapes = (3, tokens, 256), (4, 512, 256), (4, 256, 256)
    x, up, down = (torch.empty(shape, dtype=torch.bfloat16) for shape in shapes)
    _, weights, _, _, *plan = routing.route(torch.empty(3, tokens, 4), 2, True)
    operands = x, weights, up, None, down, *plan
    y, pre = experts.forward(*operands, "swiglu", True)
    experts.backward(y, *operands, pre, "swiglu", 1, [True, True, True, False, True])


def permutations(dtype, width):
    x, indices = torch.empty(4, width, dtype=dtype), torch.zeros(4, 1, dtype=torch.int32)
    sketch.compare(x, sketch.sketch(x), 0.1)
    permute.gather(x, None, indices, indices[:, 0])
    permute.row_dot(x, x, indices, indices[:, 0])
    permute.expert_sums(x, x[:, :1], indices, indices[:, 0], indices[:, 0], 0)


if __name__ == "__main__":
    capability = divmod(int(sys.argv[1]), 10)
    card = Card(capability, 2, int(sys.argv[2]) << 10)
    runner.card, runner.Runner = lambda device: card, compiling_runner
    small_layer(1)
    first = len(VARIANTS)
    in_parts(torch.bfloat16, 4096, 256, 256)
    assert len(VARIANTS) == first, "it compiled again"
    in_parts(torch.float32, 4096, 256, 256, "relu2")
    before = binaries._compile.cache_info().misses, len(VARIANTS)
    for tokens in 1, 17, 100_000:
        in_parts(torch.bfloat16, tokens, 256, 256)
        in_parts(torch.float32, tokens, 256, 256, "relu2")
    small_layer(4096)
    per_example(16)
    assert (binaries._compile.cache_info().misses, len(VARIANTS)) == before, "it compiled again"
    in_parts(torch.bfloat16, 4096, 260, 4100)
    in_parts(torch.float16, 4096, 264, 4104, "gelu", biased=True)
    in_parts(torch.float16, 16, 7, 5, "gelu", biased=True)
    in_parts(torch.float64, 16, 32, 32, "reglu")
    for dtype in torch.bfloat16, torch.float16, torch.float32, torch.float64:
        permutations(dtype, 7)
        permutations(dtype, 32)
    rows = torch.empty(512, 256, dtype=torch.bfloat16)
    matmul.grouped_matmul(rows, rows[None, :256], torch.zeros(2, dtype=torch.int32))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    in_parts(torch.float32, 4096, 256, 256)
    ids = torch.zeros(4, 1, dtype=torch.int64)
    routing.sort(ids, ids == 0, 10_000, 4)
    routing.offsets(ids[:, 0], 4)
    compile_step(Kernel("random.cu", "philox"), card)
    print(json.dumps(COMPILED))
