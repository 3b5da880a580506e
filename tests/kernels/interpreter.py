"""Run the GPU backend's programs on the CPU: Triton interpreted, and twins for the CUDA C++."""

from functools import partial
from unittest import mock

import numpy
import torch
from triton.runtime import interpreter

from puremoe.kernels import backend
from puremoe.kernels.gpu import adapters, experts, matmul, tangents, tiling
from puremoe.kernels.gpu.tiles import activations
from puremoe.kernels.reference import permute
from puremoe.kernels.runtime import runner
from puremoe.kernels.runtime.launch import Kernel
from puremoe.kernels.runtime.program import Buffer, Card


def install(monkeypatch):
    monkeypatch.setattr(runner, "card", lambda device: Card((8, 0), 2, 0))
    monkeypatch.setattr(runner, "Runner", Interpreted)
    # The smallest tiles are the quickest here, and give small problems several of them.
    for rule in "along_rows", "outer":
        monkeypatch.setattr(tiling, rule, lambda *_: tiling.Tiling(16, 32, 16, 1, 1, piece=16))
    monkeypatch.setattr(tiling, "copies_rows", lambda width: width > 32)
    for name in "expm1", "log1p", "tanh", "pow":  # The interpreter has no libdevice.
        monkeypatch.setattr(activations.libdevice, name, partial(in_numpy, name))
    gpu, load = (
        {"matmul": matmul, "experts": experts, "tangents": tangents, "adapters": adapters},
        backend.load,
    )
    monkeypatch.setattr(backend, "load", lambda job, *a, **k: gpu.get(job) or load(job, *a, **k))


def in_numpy(name, *blocks):
    data = getattr(numpy, "power" if name == "pow" else name)(*(x.handle.data for x in blocks))
    return type(blocks[0])(interpreter.TensorHandle(data, blocks[0].dtype), blocks[0].type)


class Interpreted:
    def __init__(self, program, given, results, device):
        self.launches, self.owned, self.results = program.launches, program.buffers[given:], results

    def __call__(self, given, pointers):
        tensors = [x for x in given if x is not None] + [*map(poisoned, self.owned)]

        def fill(arg):
            if isinstance(arg, Buffer):
                return tensors[arg.slot]
            return type(arg)(map(fill, arg)) if isinstance(arg, tuple | list) else arg

        for kernel, blocks, args, options in self.launches:
            if isinstance(kernel, Kernel):
                TWINS[kernel.name](*fill(args))
            else:
                interpret(kernel[(blocks,)], *fill(args), **options)
        return fill(self.results)


def poisoned(buffer):
    poison = torch.nan if buffer.dtype.is_floating_point else -(2**31)
    return torch.full(buffer.shape, poison, dtype=buffer.dtype)


def interpret(kernel, *args, **options):
    # The interpreter patches triton.language on every call of a device function, which is much of
    # its time. Once for each module is enough.
    patched, patch_language = {}, interpreter._patch_lang

    def patch_once(f):
        if f.__module__ not in patched:
            patched[f.__module__] = patch_language(f)
        return patched[f.__module__]

    with mock.patch.object(interpreter, "_patch_lang", patch_once):
        kernel(*args, **options)


def combine(at, rows, scale, out, shares):
    out.copy_(permute.combine(rows, scale, *at[:2]))
    if (sums := shares[2]) is not None:
        targets = at[0].flatten(-2).long()
        taken = shares[0].sum(0).gather(-1, targets.clamp(min=0))
        sums.copy_(taken.where(targets >= 0, 0).view(sums.shape))


def fill_spare(offsets, rows, *_):
    rows.masked_fill_((torch.arange(rows.shape[-2]) >= offsets[..., -1:])[..., None], 0)


def owners(offsets, rows):
    """[..., R, E]: which expert has each row."""
    row = torch.arange(rows)[:, None]
    return (offsets[..., None, :-1] <= row) & (row < offsets[..., None, 1:])


def expert_sums(at, offsets, experts, sharers, x, scale, sums):
    rows = x if scale is None else permute.gather(x, scale, *at[:2])
    terms = rows[..., None, :].where(owners(offsets, rows.shape[-2])[..., None], 0)
    sums.copy_(terms.reshape(*sums.shape[:-2], -1, *sums.shape[-2:]).sum(-3))


def add_bias_dots(at, offsets, experts, x, bias, dots):
    rows = bias[..., None, :, :].where(owners(offsets, at[1].shape[-1])[..., None], 0).sum(-2)
    dots += permute.row_dot(x, rows, *at[:2])


TWINS = {
    "expert_sums": expert_sums,
    "add_bias_dots": add_bias_dots,
    "gather": lambda at, x, scale, out: out.copy_(permute.gather(x, scale, *at[:2])),
    "combine": combine,
    "fill_spare": fill_spare,
}
