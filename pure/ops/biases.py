"""The primitives for the experts' output biases. Each one's derivatives are the others.

They are ``permute``'s three for the case that all of an expert's rows are equal, so no row is
made. A dense product would do the same, but 0 times NaN would carry one expert's NaN to all tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from puremoe.kernels import backend, biases
from puremoe.kernels.precision import wide
from puremoe.pure.primitive import Operation, Rule, batch_at, multilinear

_PLAN = "Tensor targets, Tensor sources, Tensor offsets"


def _batch(op: Callable[[], Operation]) -> Rule:
    """As in ``matmul``, batch axes that share the biases come last, and the biases lack them."""

    def batch(size: int, in_dims: Sequence[Any], bias: Tensor, *args: Tensor) -> tuple[Any, int]:
        at = bias.ndim - 2 if in_dims[0] is None else 0
        if in_dims[0] is not None:
            bias = batch_at(bias, in_dims[0], size)
        pairs = zip(args, in_dims[1:], strict=True)
        return op()(bias, *(batch_at(x, dim, size, at) for x, dim in pairs)), at

    return batch


def _batch_sums(size: int, in_dims: Sequence[Any], *args: Any) -> tuple[Tensor, int]:
    *tensors, keep = (batch_at(x, dim, size) for x, dim in zip(args, in_dims, strict=True))
    return _expert_sums_p(*tensors, keep + 1), 0


def _fake_sums(
    x: Tensor, scale: Tensor, targets: Tensor, sources: Tensor, offsets: Tensor, keep: int
) -> Tensor:
    return x.new_empty((*x.shape[:keep], offsets.shape[-1] - 1, x.shape[-1]))


token_biases_p: Operation = multilinear(
    f"token_biases(Tensor bias, Tensor scale, {_PLAN}) -> Tensor",
    kernel=biases.token_biases,
    fake=lambda bias, scale, *_: bias.new_empty((*scale.shape[:-1], bias.shape[-1])),
    batch=_batch(lambda: token_biases_p),
    transposes=(
        lambda g, bias, scale, *plan: _expert_sums_p(g, scale, *plan, len(bias.shape) - 2),
        lambda g, bias, scale, *plan: _bias_dots_p(bias, g, *plan),
    ),
)

_bias_dots_p: Operation = multilinear(
    f"bias_dots(Tensor bias, Tensor x, {_PLAN}) -> Tensor",
    kernel=biases.bias_dots,
    fake=lambda bias, x, targets, *_: x.new_empty(targets.shape, dtype=wide(x.dtype)),
    batch=_batch(lambda: _bias_dots_p),
    transposes=(
        lambda g, bias, x, *plan: _expert_sums_p(x, g, *plan, len(bias.shape) - 2),
        lambda g, bias, x, *plan: token_biases_p(bias, g, *plan),
    ),
)

# Sums over all but the first ``keep`` batch axes.
_expert_sums_p: Operation = multilinear(
    f"expert_sums(Tensor x, Tensor scale, {_PLAN}, int keep) -> Tensor",
    kernel=lambda x, *args: backend.load("permute", x.device).expert_sums(x, *args),
    fake=_fake_sums,
    batch=_batch_sums,
    transposes=(
        lambda g, x, scale, *plan_and_keep: token_biases_p(g, scale, *plan_and_keep[:-1]),
        lambda g, x, scale, *plan_and_keep: _bias_dots_p(g, x, *plan_and_keep[:-1]),
    ),
)
