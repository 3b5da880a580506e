"""The twin of ``reference.clearing``. Where ``x`` is kept, it touches none of it."""

from torch import Tensor

from puremoe.kernels.runtime.launch import Kernel, launch


def clear_unless(keeps: Tensor, x: Tensor) -> None:
    launch(Kernel("clear.cu", "clear_unless"), x.device, 256, 256, keeps, x, x.nbytes)
