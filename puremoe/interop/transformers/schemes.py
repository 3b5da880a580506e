"""How quantised models store a weight: its codes and scales, under names with other endings."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from puremoe.kernels.reference import packing
from puremoe.pure.checks import Checker
from puremoe.pure.layer.stand_ins import scales_by_row
from puremoe.pure.weights import PACKED, Packed, format_of

_TENSORS_FORMATS = {"pack-quantized": ("int4", "int"), "mxfp4-pack-quantized": ("mxfp4", "float")}


class Scheme(NamedTuple):
    """A weight's tensors come as a list, in the order of ``endings``: its codes, then its scales.

    Attributes:
        block: The rows and columns that share a scale. Zero stands for all.
        transposed: The model's own weight is ``[in, out]``, though the codes are ``[out, in]``.
        powers: The scales must be powers of two.
    """

    format: str
    endings: tuple[str, ...]
    block: tuple[int, int]
    transposed: bool = False
    powers: bool = False

    def read(self, check: Checker, name: str, stored: list[Tensor]) -> Packed:
        codes, grid, *sizes = stored
        kinds = {"fp8": torch.float8_e4m3fn, "int4": torch.int32, "mxfp4": torch.uint8}
        is_scale = grid.dtype == torch.uint8 if self.format == "mxfp4" else grid.is_floating_point()
        if codes.dtype != kinds[self.format] or not is_scale or codes.ndim < 2 + self.transposed:
            raise check.fail(
                f"{name} has {codes.dtype} codes of shape {list(codes.shape)} and {grid.dtype} "
                f"scales, which is not {self.format}"
            )
        codes = (codes.flatten(-2) if self.transposed else codes).contiguous().view(torch.uint8)
        shape = packing.unpacked_shape(codes, self.format)
        if sizes and sizes[0].tolist() != [*shape]:
            raise check.fail(f"{name} has codes for {list(shape)}, but is {sizes[0].tolist()}")
        block = self._block(shape)
        wanted = *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])
        if self.block == (0, 0) and grid.numel() == torch.Size(wanted).numel():
            grid = grid.reshape(wanted)
        check.tensor(f"the scales of {name}", grid, wanted)
        if block[0] == 1 and shape[-1] % block[1] == 0:  # The backend reads it at every call.
            return PACKED[self.format](codes, _usable(grid))
        return PACKED[self.format](codes, scales_by_row(_usable(grid), block, shape))

    def write(
        self, check: Checker, name: str, new: Tensor | Packed, old: list[Tensor]
    ) -> list[Tensor]:
        """New codes and scales, stored as ``old`` are. A plain weight is rounded."""
        if isinstance(new, Tensor):
            block = self._block(new.shape)
            grid = packing.grid_of_scales(new, self.format, block, old[1].dtype, powers=self.powers)
            if not (new.isfinite().all() and _usable(grid).isfinite().all()):
                raise check.fail(f"{name} would overflow as {self.format}")
            codes = packing.pack(new, scales_by_row(_usable(grid), block, new.shape), self.format)
        else:
            codes, grid = new[0], self._grid(check, name, new, old[1].dtype)
        return [codes.view(old[0].dtype).view(old[0].shape), grid.reshape(old[1].shape)]

    def _grid(self, check: Checker, name: str, packed: Packed, dtype: torch.dtype) -> Tensor:
        scales, shape = packed.scales, packing.unpacked_shape(packed[0], format_of(packed))
        block, run = self._block(shape), shape[-1] // scales.shape[-1]
        if format_of(packed) == self.format and block[1] % run == 0:
            grid = scales[..., :: block[0], :: block[1] // run].to(dtype)
            exact = scales_by_row(_usable(grid), block, shape)
            is_power = (scales.frexp().mantissa == 0.5).all() if self.powers else True
            if exact.shape == scales.shape and (exact == scales).all() and is_power:
                return grid
        raise check.fail(
            f"{name} is stored in {self.format} with {dtype} scales for blocks of {list(block)}, "
            "which cannot hold this packed weight exactly. To round it again, dequantize it."
        )

    def _block(self, shape: Any) -> tuple[int, int]:
        return self.block[0] or max(shape[-2], 1), self.block[1] or max(shape[-1], 1)


def _usable(grid: Tensor) -> Tensor:
    """Torch has no arithmetic for 8-bit floats."""
    return grid.float() if grid.is_floating_point() and grid.itemsize == 1 else grid


def scheme_of(check: Checker, label: str, settings: Mapping[str, Any]) -> Scheme | None:
    text = settings.get("text_config")
    inner = text.get("quantization_config") if isinstance(text, dict) else None
    if not (given := settings.get("quantization_config") or inner):
        return None
    try:
        return _scheme(given)
    except (AttributeError, LookupError, TypeError):
        what = repr(given)[:200]
    except ValueError as error:
        what = str(error)
    raise check.fail(
        f"{label} is quantised with {what}, which is not supported; use a dequantised copy of the "
        "model, or one in fp8, MXFP4 or compressed-tensors' int4"
    )


def _scheme(given: Any) -> Scheme:
    if (method := given["quant_method"]) == "mxfp4":
        return Scheme("mxfp4", ("_blocks", "_scales"), (1, 32), transposed=True)
    if method == "fp8":
        rows, columns = map(_size, sizes) if (sizes := given.get("weight_block_size")) else (0, 0)
        powers = given.get("scale_fmt") == "ue8m0"
        return Scheme("fp8", ("", "_scale_inv"), (rows, columns), powers=powers)
    if method != "compressed-tensors":
        raise ValueError(method)
    if given["format"] not in _TENSORS_FORMATS:
        raise ValueError(f"{method}' {given['format']}")
    if given.get("transform_config"):
        raise ValueError(f"{method}' transforms")
    format, kind = _TENSORS_FORMATS[given["format"]]
    groups = set()
    for weights in [group["weights"] for group in given["config_groups"].values()]:
        for name, usual in {"num_bits": 4, "type": kind, "symmetric": True}.items():
            if weights.get(name, usual) != usual:
                raise ValueError(f"{method}' {name}={weights[name]!r}")
        groups.add(0 if weights.get("strategy") == "channel" else _size(weights["group_size"]))
    if len(groups) != 1:
        raise ValueError(f"{method}' groups of several sizes")
    endings = ("_packed", "_scale", "_shape")[: 3 if format == "int4" else 2]
    return Scheme(format, endings, (1, groups.pop()))


def _size(x: Any) -> int:
    if type(x) is not int or not 0 < x <= 4096:
        raise ValueError(f"blocks of size {x!r:.40}")
    return x
