"""Muon: a momentum whose singular values are all brought near 1."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from puremoe.kernels import adam
from puremoe.kernels.multi_tensor import Columns, dtypes
from puremoe.kernels.muon import momentum_in_place
from puremoe.kernels.precision import wide
from puremoe.kernels.reference.adam import HYPERS, Options, Scalars, scale_and_skip
from puremoe.kernels.reference.muon import iteration_dtype
from puremoe.pure import tracking, tree
from puremoe.pure.checks import Checker
from puremoe.pure.ops.orthogonal import momentum_p, orthogonalise_p
from puremoe.pure.optim import settings
from puremoe.pure.optim.optimizers import Optimizer, adamw, around
from puremoe.pure.optim.partition import partition
from puremoe.pure.optim.primitives import update
from puremoe.pure.optim.recipe import Recipe, check_dtype, for_each_leaf
from puremoe.pure.optim.rules import Option, Rows, Whereabouts
from puremoe.pure.optim.step import is_transformed
from puremoe.pure.sharding.collectives import all_to_all
from puremoe.pure.sharding.mesh import group_of
from puremoe.pure.sharding.specs import P, leaf_names, regroup
from puremoe.pure.tree import Tree

_check = Checker("muon")

_SCALES: dict[str, Callable[[int, int], float]] = {
    "shape": lambda height, width: math.sqrt(max(1, height / width)),
    "adamw": lambda height, width: 0.2 * math.sqrt(max(height, width)),
}
# From arXiv 2505.16932. The margin keeps a singular value that rounding took past 1 from growing.
_POLAR_EXPRESS = [
    (a / 1.02, b / 1.02**3, c / 1.02**5)
    for a, b, c in [
        (8.287212018, -23.595886519, 17.300387313),
        (4.107059112, -2.947849917, 0.544843108),
        (3.948690853, -2.908902116, 0.551819139),
        (3.318419657, -2.488488024, 0.510048940),
        (2.300652020, -1.668903985, 0.418807312),
    ]
]
# Words in the path of a matrix that is no hidden layer's.
_NOT_HIDDEN = "emb", "head", "wte", "wpe", "classifier", "router", "bias", "norm", "conv"


def muon(
    lr: Option,
    *,
    momentum: Option = 0.95,
    nesterov: bool = True,
    weight_decay: Option = 0.1,
    scale: str = "shape",
    parts: Tree | Callable[[Tree], Tree] = 1,
    coefficients: str | Sequence[Sequence[float]] = ((3.4445, -4.775, 2.0315),) * 5,
    eps: Option = 1e-7,
    dtype: torch.dtype | None = None,
    state_dtype: torch.dtype | None = None,
    decay_mask: Tree | Callable[[Tree], Tree] = None,
    max_grad_norm: Option | None = None,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """Muon, for matrices ``[..., out, in]``. Leading axes hold separate ones, such as experts.

    The defaults are those of ``torch.optim.Muon``, and the other arguments those of ``adamw``.

    Args:
        momentum: The share of the gradients' running mean that each step keeps.
        nesterov: Take the direction from that mean as it would be a step later.
        scale: ``"shape"`` multiplies the direction by ``sqrt(max(1, out / in))``. ``"adamw"``, by
            ``0.2 * sqrt(max(out, in))``, so that AdamW's rate and decay carry over.
        parts: Take a matrix's rows for so many separate matrices, such as 2 for the gate and up
            halves. It is a number, or a tree or a function as for ``decay_mask``.
        coefficients: ``(a, b, c)`` for each step of the iteration, which takes a singular value
            ``s`` to ``a s + b s^3 + c s^5``; or ``"polar_express"``.
        eps: A matrix is first divided by ``sqrt(its sum of squares + eps^2)``.
        dtype: The iteration's. By default it is bfloat16 on a GPU and float32 on a CPU, or
            float64 for such parameters. On Hopper, the steps between a bfloat16 operand and
            result run in float16. Derivatives are taken in at least float32.

    >>> optimizer, w = muon(0.1, weight_decay=0.0), torch.zeros(2, 2)
    >>> optimizer.step(w, torch.tensor([[100.0, 0.0], [0.0, 1.0]]), optimizer.init(w))[0]
    tensor([[-0.0696,  0.0000],
            [ 0.0000, -0.0699]])
    """
    _check.one_of("scale", scale, _SCALES)
    check_dtype("muon", "dtype", dtype)
    options = {"momentum": momentum, "b2": 0.0, "eps": eps}
    rule = _Muon(options, nesterov, scale, parts, _flat(coefficients), dtype)
    shared = decay_mask, max_grad_norm, skip_nonfinite, state_dtype
    return around("muon", Recipe(rule, lr, weight_decay, True, *shared))


def muon_adamw(
    lr: Option,
    *,
    weight_decay: Option = 0.1,
    momentum: Option = 0.95,
    b1: Option = 0.9,
    b2: Option = 0.95,
    gated: bool = True,
    max_grad_norm: Option | None = None,
    skip_nonfinite: bool = False,
) -> Optimizer:
    """The usual recipe for a model: Muon on its hidden matrices, and AdamW on the rest.

    Muon is scaled to match AdamW, so one rate and one decay serve both. Vectors and biases do not
    decay. A matrix is hidden unless it is a ``gate``, or its path has ``emb``, ``head``, ``wte``,
    ``wpe``, ``classifier``, ``router``, ``bias``, ``norm`` or ``conv`` in it. For other names, or
    other options, use ``partition``.

    Args:
        gated: Each leaf called ``up`` has two halves, as with SwiGLU, and Muon takes them apart.

    >>> state = muon_adamw(1e-3).init(init_moe(key(0), MoEConfig(8, 16, 4, TopK(2))))
    >>> state.nu["experts"], state.nu["router"]["weight"].shape
    ({'up': (), 'down': ()}, torch.Size([4, 8]))
    """
    parts, mask = partial(_by_name, halves) if gated else 1, partial(_by_name, decays)
    optimizers: Any = {
        True: muon(lr, momentum=momentum, weight_decay=weight_decay, scale="adamw", parts=parts),
        False: adamw(lr, b1=b1, b2=b2, weight_decay=weight_decay, decay_mask=mask),
    }
    shared: Any = {"max_grad_norm": max_grad_norm, "skip_nonfinite": skip_nonfinite}
    return partition(optimizers, partial(_by_name, is_hidden), **shared)


def is_hidden(names: Sequence[str], p: Tensor) -> bool:
    """Whether Muon suits the leaf whose path has these ``names``."""
    path = ".".join(names)
    is_gate = [*names[-2:]] == ["gate", "weight"] or [*names[-2:]] == ["shared", "gate"]
    return p.ndim > 1 and not is_gate and not any(word in path for word in _NOT_HIDDEN)


def halves(names: Sequence[str], _: Tensor) -> int:
    return 2 if [*names[-1:]] == ["up"] else 1


def decays(names: Sequence[str], p: Tensor) -> bool:
    return p.ndim > 1 and "bias" not in "".join(names[-1:])


def _by_name(f: Callable[[list[str], Tensor], Any], params: Tree) -> Tree:
    leaves, structure = tree.flatten(params)
    paths = [".".join([str(key) for key in path]).lower().split(".") for path in structure.paths()]
    return tree.unflatten(structure, [f(*pair) for pair in zip(paths, leaves, strict=True)])


def _flat(coefficients: Any) -> list[float]:
    if isinstance(coefficients, str):
        _check.one_of("coefficients", coefficients, ["polar_express"])
        coefficients = _POLAR_EXPRESS
    for step in coefficients if isinstance(coefficients, Sequence) and coefficients else [None]:
        numbers = step if isinstance(step, Sequence) and len(step) == 3 else [None]
        if not all(isinstance(x, Real) and math.isfinite(x) for x in numbers):
            raise _check.fail(
                f"coefficients is {coefficients!r:.80}, but must have (a, b, c) for each step, "
                "such as [(3.4445, -4.775, 2.0315)] * 5"
            )
    return [float(x) for step in coefficients for x in step]


class _Bucket(NamedTuple):
    """Leaves whose matrices are orthogonalised together."""

    members: list[int]
    spec: P
    parts: int


class _Muon(NamedTuple):
    options: dict[str, Option]
    nesterov: bool
    scale: str
    parts: Tree
    coefficients: list[float]
    dtype: torch.dtype | None
    moments: int = 1
    takes_shards: bool = True

    def slots(self, p: Tensor, zeros: Callable[[], Tensor]) -> tuple[Tree, Tree]:
        return zeros(), ()

    def apply(
        self, columns: Columns, scalars: Scalars, options: Options, where: Whereabouts
    ) -> Rows:
        buckets = self._buckets(columns[1], where)
        return self._rows(buckets, columns, scalars, options, where.is_donated)

    def _rows(
        self,
        buckets: list[_Bucket],
        columns: Columns,
        scalars: Scalars,
        options: Options,
        is_donated: bool,
    ) -> Iterator[tuple[int, list[Tensor]]]:
        """A bucket at a time, so that a donated step holds no second copy of the rest."""
        grads, params, mu, _, residuals = columns
        factors, skip, eps = _numbers(scalars, options, mu[0].device, wide(*dtypes(columns)[1:]))
        carrier = self._carrier(eps, [*grads, *mu, factors])
        advance, descend = (
            (_advance_in_place, _descend_in_place) if is_donated else (momentum_p, update)
        )
        for members, spec, parts in buckets:
            pairs = [
                advance(grads[i], mu[i], factors, skip, self.nesterov, carrier) for i in members
            ]
            ahead = [x for _, x in pairs]
            moves = _on_whole_matrices(partial(self._direction, eps, parts), ahead, spec)
            height, width = _whole_shape(params[members[0]], spec)
            scale = _SCALES[self.scale](height // parts, max(width, 1))
            own = [[column[i] for i in members] if column else [] for column in (params, residuals)]
            shared = _as_sgd(scalars, options, scale, members)
            results = descend(moves, own[0], [], [], own[1], *shared)
            for place, i in enumerate(members):
                p, *residual = results[place :: len(members)]
                yield i, [p, pairs[place][0], *residual]

    def _carrier(self, eps: Tensor, sources: list[Tensor]) -> torch.dtype:
        """The direction's dtype. Where it is rounded to bfloat16, only derivatives need more."""
        is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in (eps, *sources))
        is_rounded = iteration_dtype(eps, self.dtype) == torch.bfloat16
        return torch.bfloat16 if is_rounded and not (is_recorded or is_transformed()) else eps.dtype

    def _direction(self, eps: Tensor, parts: int, x: Tensor) -> Tensor:
        count, height, width = x.shape
        if x.numel() == 0:
            return x
        blocks = x.reshape(count * parts, height // parts, width)
        return orthogonalise_p(blocks, eps, self.coefficients, self.dtype).reshape(x.shape)

    def _buckets(self, params: Sequence[Tensor], where: Whereabouts) -> list[_Bucket]:
        """Like leaves are joined until there is a matrix for each of the ranks that cut them."""
        counts = for_each_leaf(
            "muon.step", "parts", self.parts, where.params, where.structure, None
        )
        full: list[_Bucket] = []
        filling: dict[Any, _Bucket] = {}
        for i, (p, position) in enumerate(zip(params, where.positions, strict=True)):
            spec, parts = where.spec(position), counts[position]
            cuts = _matrix_cuts(spec, p.ndim)
            if problem := _problem(p, parts, spec):
                name = leaf_names(where.params, "params")[position]
                raise ValueError(f"muon.step: {name} {problem}")
            kind = tuple(p.shape), spec.dims, tuple(spec.parts.items()), parts
            members = filling.setdefault(kind, _Bucket([], spec, parts)).members
            members.append(i)
            if len(members) * math.prod(p.shape[:-2]) >= math.prod([cut[2] for cut in cuts]):
                full.append(filling.pop(kind))
        return [*full, *filling.values()]


def _numbers(
    scalars: Scalars, options: Options, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The factors and the flag of ``momentum_p``, and ``eps``. All experts have the same."""
    hyper = scalars.hyper.flatten()[:HYPERS]
    scale, skip = scale_and_skip(scalars._replace(hyper=hyper), options, device, hyper.dtype)
    numbers = torch.stack([scale.to(hyper.device), hyper[0], 1 - hyper[0], hyper[2]])
    numbers = numbers.to(dtype).to(device)
    return numbers[:3], skip.to(device) if options.skip_nonfinite else None, numbers[3]


def _as_sgd(scalars: Scalars, options: Options, scale: float, members: list[int]) -> list[Any]:
    """The last arguments of ``update``. A direction is used as SGD would use a gradient."""
    decay, count, squares = scalars.hyper[..., -1], scalars.steps, scalars.squares
    batch = (*decay.shape,)
    values = 0.0, 0.0, 0.0, 0.0, scale, math.inf, decay  # As in ``Scalars``.
    hyper = settings.stack(values, count.device, batch, for_kernel=True)
    squares = squares.expand(batch) if squares is not None and options.skip_nonfinite else None
    choices = [options.settings[i] for i in members] if options.settings else []
    options = options._replace(settings=choices, bias_correction=False)
    return [hyper, scalars.rates, count.expand(batch), squares, *options]


def _advance_in_place(g: Tensor, mu: Tensor, factors: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    ahead = tracking.untracked(momentum_in_place, g, mu, factors, *rest)
    tracking.inherit([ahead, mu], [[g, mu, factors]] * 2)
    return mu, ahead


def _descend_in_place(*args: Any) -> list[Tensor]:
    columns, scalars, options = args[:5], Scalars(*args[5:9]), Options(*args[9:])
    tracking.untracked(adam.update_in_place, columns, None, scalars, options)
    for column in filter(None, columns[1:]):
        sources = zip(columns[0], columns[1], strict=True)
        tracking.inherit(column, [[*pair, scalars.hyper, scalars.rates] for pair in sources])
    return [x for column in columns[1:] for x in column]


def _problem(p: Tensor, parts: Any, spec: P) -> str | None:
    if p.ndim < 2:
        return (
            f"has shape {list(p.shape)}, and Muon takes only matrices. Give it another optimizer "
            "with partition, or use muon_adamw."
        )
    height, _ = _whole_shape(p, spec)
    if type(parts) is not int or parts < 1 or height % parts:
        return f"has {height} rows, and parts gives {parts!r}, which must divide them"
    return None


def _matrix_cuts(spec: P, ndim: int) -> list[tuple[int, tuple[str, ...], int, int]]:
    """For each cut through a stack ``[N, out, in]``: its dimension, axes, ranks and parts."""
    return [
        (dim - ndim + 3, axes, group_of("muon.step", axes).size, spec.parts.get(dim, 1))
        for dim, axes in enumerate(spec.dims)
        if axes and dim >= ndim - 2
    ]


def _whole_shape(p: Tensor, spec: P) -> tuple[int, int]:
    ranks = {dim: count for dim, _, count, _ in _matrix_cuts(spec, p.ndim)}
    return p.shape[-2] * ranks.get(1, 1), p.shape[-1] * ranks.get(2, 1)


def _on_whole_matrices(f: Callable[[Tensor], Tensor], xs: list[Tensor], spec: P) -> list[Tensor]:
    """``f`` of a stack of whole matrices. Ranks trade pieces, so that only one gets each matrix."""
    shape, cuts = xs[0].shape, _matrix_cuts(spec, xs[0].ndim)
    count = len(xs) * math.prod(shape[:-2])
    stack = (torch.stack(xs) if len(xs) > 1 else xs[0]).reshape(count, *shape[-2:])
    if spare := -count % math.prod([ranks for _, _, ranks, _ in cuts]):
        stack = F.pad(stack, (0, 0, 0, 0, 0, spare))
    for dim, axes, ranks, parts in cuts:
        stack = regroup(all_to_all(stack, axes, split_dim=0, concat_dim=dim), dim, ranks, parts)
    stack = f(stack)
    for dim, axes, ranks, parts in cuts[::-1]:
        stack = all_to_all(regroup(stack, dim, parts, ranks), axes, split_dim=dim, concat_dim=0)
    return [*stack[:count].reshape(len(xs), *shape).unbind()]
