"""Whether the GPU backend can run here."""

import torch


def problem(index: int | None) -> str | None:
    """Why it cannot run on the GPU ``index``, or ``None`` if it can."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    capability = torch.cuda.get_device_capability(index)
    if capability < (8, 0):
        return f"the {torch.cuda.get_device_name(index)} is older than Ampere"
    try:
        _compile_a_kernel_of_each_kind(capability)
    except Exception as error:
        return f"its kernels do not compile: {error}"
    return None


def _compile_a_kernel_of_each_kind(capability: tuple[int, int]) -> None:
    from puremoe.kernels.gpu.tiles.schedule import build_table
    from puremoe.kernels.runtime import binaries, nvrtc
    from puremoe.kernels.runtime.program import Buffer, Launch

    nvrtc.cubin("random.cu", (), capability)
    indices = Buffer(0, (1,), (1,), torch.int32, aligned=True)
    binaries.bind(Launch(build_table, 1, (indices, indices, 1, 1, 1), {"M": 128}), capability)
