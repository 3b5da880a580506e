"""Compile what the GPU backend would launch, with no GPU: `python -m tests.kernels.offline 90`.

The backend's own Python runs on CPU tensors, and each launch is replaced by a compilation.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from puremoe.kernels.gpu import experts, matmul, nvrtc, permute, random, routing, tiling


def without_a_gpu(arch):
    """Patch the backend, and return the list to which its compiled kernels are appended."""
    compiled = []
    card = SimpleNamespace(major=arch // 10, multi_processor_count=2)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )

    def run(kernel, device, programs, *args, **constants):
        binary = kernel.warmup(*args, grid=(1,), **constants)
        features = [word for word in ("wgmma", "cp.async.bulk") if word in binary.asm["ptx"]]
        compiled.append(
            {"name": binary.name, "shared": binary.metadata.shared, "features": features}
        )
        assert "atom." not in binary.asm["ptx"]
        return binary

    def launch(kernel, *args, shared_bytes=0):
        assert kernel.name.encode() in nvrtc.cubin(kernel.file, kernel.defines, divmod(arch, 10))
        compiled.append({"name": kernel.name, "shared": shared_bytes, "features": []})

    matmul.run = run
    matmul.properties = tiling.properties = lambda device: card
    permute.launch = routing.launch = random.launch = launch
    return compiled


def layer(dtype, tokens, dim, hidden, activation="swiglu", biased=False):
    x, weights = torch.empty(tokens, dim, dtype=dtype), torch.empty(tokens, 2, dtype=dtype)
    weights = weights if dtype == torch.float64 else weights.float()
    up = x.new_empty(4, hidden * (2 if "glu" in activation else 1), dim)
    chosen = routing.top_k(weights.new_empty(tokens, 4), 2)
    plan = routing.sort(chosen, chosen > 0, 4, 2 * tokens)
    operands = x, weights, up, up[..., 0] if biased else None, x.new_empty(4, dim, hidden), *plan
    y, pre = experts.forward(*operands, activation, True)
    experts.backward(y, *operands, pre, activation, 0, [True, True, True, biased, True])


def permutations(dtype, width):
    x, indices = torch.empty(4, width, dtype=dtype), torch.zeros(4, 1, dtype=torch.int32)
    permute.gather(x, None, indices, indices[:, 0])
    permute.row_dot(x, x, indices, indices[:, 0])
    permute.fill_spare(x, indices[:, 0])


if __name__ == "__main__":
    compiled = without_a_gpu(int(sys.argv[1]))
    layer(torch.bfloat16, 4096, 1024, 1024)
    layer(torch.float16, 16, 7, 5, "gelu", biased=True)
    layer(torch.float32, 4096, 256, 256, "relu2")
    layer(torch.float64, 16, 32, 32, "reglu")
    for dtype in torch.bfloat16, torch.float16, torch.float32, torch.float64:
        permutations(dtype, 7)
        permutations(dtype, 32)
    random.philox(torch.tensor(0), 1, 0)
    print(json.dumps(compiled))
