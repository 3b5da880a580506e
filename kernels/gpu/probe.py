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
        from puremoe.kernels.gpu import nvrtc

        nvrtc.cubin("random.cu", (), capability)
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC does not work: {error}"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # Builds Triton's launcher, with the C compiler.
    except Exception as error:
        return f"Triton does not work: {error}"
    return None
