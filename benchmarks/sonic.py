r"""SonicMoE as a peer, on a Hopper GPU. It is imported on the first call.

Install it without dependencies, since it pins an older torch than it needs::

    pip install --no-deps sonic-moe==0.1.2.post1 quack-kernels==0.3.11 nvidia-cutlass-dsl==4.4.2 \
        nvidia-cutlass-dsl-libs-base==4.4.2 apache-tvm-ffi torch-c-dlpack-ext numpy einops

Its full autotuning takes many minutes, so it searches the short lists below. A full search may
find something a little faster. It keeps the winners on disk: tune on an otherwise idle GPU.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

# Wide experts want the first two. The others are ping-pong, which hides narrow experts' epilogues.
TILES = {(128, 256), (256, 128), (128, 192), (128, 128), (192, 128)}
GATHER_BLOCKS = {(512, 2), (512, 8), (1024, 2), (2048, 1)}  # columns, rows


def layer(params: Any, x: Tensor, k: int) -> Tensor:
    """What ``peers.baseline`` computes, in bfloat16."""
    up, down = (params["experts"][name].permute(1, 2, 0) for name in ("up", "down"))
    router = params["router"]["weight"]
    return _load()(x, router, up, None, down, None, k, stream_id=0, concat_layout=True)[0]


@cache
def _load() -> Callable[..., tuple[Tensor, ...]]:
    # Starting its compiler's worker processes takes longer than compiling so few kernels.
    os.environ.setdefault("QUACK_COMPILE_WORKERS", "1")
    from quack.gemm_interface import gemm_dgated_tuned, gemm_gated_tuned, gemm_tuned
    from sonicmoe.functional import moe_TC_softmax_topk_layer
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel as gather

    for product in gemm_tuned, gemm_gated_tuned, gemm_dgated_tuned:
        product.configs = [c for c in product.configs if _listed(c.kwargs["config"])]
    gather.configs = [
        c
        for c in gather.configs
        if (c.kwargs["BLOCK_H"], c.kwargs["BLOCK_K"]) in GATHER_BLOCKS and c.num_warps == 4
    ]
    return moe_TC_softmax_topk_layer


def _listed(config: Any) -> bool:
    return (
        config.device_capacity == 9
        and (config.tile_m, config.tile_n) in TILES
        and (config.cluster_m, config.cluster_n) == (2, 1)
        and not config.swap_ab
    )
