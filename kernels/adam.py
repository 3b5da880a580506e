"""The optimizer's kernels, for leaves that agree in dtypes and devices. SGD is a special case."""

from itertools import chain

import torch
from torch import Tensor

from puremoe.kernels import adam_offload, backend
from puremoe.kernels.multi_tensor import Columns, Table, dense, tabulate
from puremoe.kernels.reference.adam import Given, Options, Scalars
from puremoe.kernels.reference.adam_backward import pulled_back


def update(inputs: Columns, scalars: Scalars, options: Options) -> list[Tensor]:
    """New parameters, moments and residuals, one column after another."""
    device = inputs[0][0].device
    outputs = [adam_offload.empty_like(column, device) for column in inputs[1:]]
    _run(tabulate(inputs, outputs, batched=scalars.steps.ndim > 0), scalars, options)
    return [x for column in outputs for x in column]


def update_in_place(inputs: Columns, table: Table | None, scalars: Given, options: Options) -> None:
    """Overwrite all but the gradients. ``table`` saves time, where the caller has one already."""
    if table is not None:
        _run(table, scalars, options)
    else:
        outputs = [list(map(dense, column)) for column in inputs[1:]]
        table = tabulate([inputs[0], *outputs], outputs, batched=scalars[2].ndim > 0)
        _run(table, scalars, options)
        for column, results in zip(inputs[1:], outputs, strict=True):
            for x, result in zip(column, results, strict=True):
                if result is not x:
                    x.copy_(result)
    # Or a pending backward pass would use the new values unawares.
    torch.autograd.graph.increment_version(chain(*inputs[1:]))


def pull_back(
    inputs: Columns, cotangents: Columns, scalars: Scalars, options: Options
) -> list[Tensor]:
    """As ``reference.adam_backward.pulled_back``."""
    devices = [column[0].device for column in inputs if column]
    if devices[-1] != devices[0] or backend.name(devices[0], "adam") == "reference":
        return [x.contiguous() for x in pulled_back(inputs, cotangents, scalars, options)]
    outputs = [adam_offload.empty_like(column, devices[0]) for column in inputs]
    table = tabulate(inputs, outputs[1:], batched=scalars.steps.ndim > 0)
    other = tabulate([inputs[0], *cotangents], outputs[:1], batched=scalars.steps.ndim > 0)
    if options.settings:
        table.rows["setting"] = options.settings
    sums = backend.load("adam", devices[0]).pull_back(table, other, scalars, options)
    return [*(x for column in outputs for x in column), sums]


def sum_squares(table: Table) -> Tensor:
    """The float64 sum of the squares of all gradients, for each member of the batch."""
    return backend.load("adam", table.inputs[0][0].device).sum_squares(table)


def _run(table: Table, scalars: Given, options: Options) -> None:
    if options.settings:
        table.rows["setting"] = options.settings
    _, params, mu, _, residual = table.inputs
    device = params[0].device
    is_offloaded = (mu or residual or params)[0].device != device
    kernels = adam_offload if is_offloaded else backend.load("adam", device)
    kernels.update(table, scalars, options)
