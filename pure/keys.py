"""Random numbers without state. A key is an int64 scalar, and the generator is Philox-4x32-10.

A key gives the same bits in a loop, under ``vmap``, compiled, and on every device. Use each once:
``split`` it, or ``fold_in`` a number, to get more.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from puremoe.kernels import backend
from puremoe.kernels.precision import cast, wide
from puremoe.kernels.reference.random import philox_at
from puremoe.pure.assertion import provided
from puremoe.pure.checks import Checker, refuse_dtensor
from puremoe.pure.primitive import Operation, batch_in_front, primitive


@dataclass(frozen=True, eq=False)
class Piece:
    """Some entries of a value of shape ``whole``, which make a tensor of ``shape``.

    They are equally long runs of the flattened value that begin at ``starts``, or else all of it.
    """

    whole: tuple[int, ...]
    shape: tuple[int, ...]
    starts: Tensor | None

    def of(self, x: Tensor) -> Tensor:
        """Those entries of the whole value ``x``."""
        if self.starts is None:
            return x
        places = self.starts.to(x.device)[:, None] + torch.arange(self.run, device=x.device)
        return x.flatten().index_select(0, places.flatten()).reshape(self.shape)

    @property
    def run(self) -> int:
        return math.prod(self.shape) // (1 if self.starts is None else max(len(self.starts), 1))


Shape = Sequence[int] | int
Device = torch.device | str | None

_DRAW, _SPLIT, _FOLD = range(3)  # Streams, so that a key's numbers and children are unrelated.

_BAD_SPAN = "randint: high - low must be from 1 to 2^40, or a power of two up to 2^62"
_NO_DISTRIBUTION = "categorical: some logits are NaN or +inf, or all of a row are -inf"

_philox: Operation = primitive(
    "philox(Tensor keys, SymInt blocks, int stream) -> Tensor",
    kernel=lambda keys, *args: backend.load("random", keys.device).philox(keys, *args),
    fake=lambda keys, blocks, _: keys.new_empty((*keys.shape, blocks, 4), dtype=torch.int32),
    batch=batch_in_front(lambda: _philox),
)
_philox_at: Operation = primitive(
    "philox_at(Tensor keys, Tensor blocks, int stream) -> Tensor",
    kernel=philox_at,
    fake=lambda keys, blocks, _: keys.new_empty((*blocks.shape, 4), dtype=torch.int32),
    batch=batch_in_front(lambda: _philox_at),
)


def key(seed: int | Tensor, *, device: Device = None) -> Tensor:
    """Make a key from an integer, or from an integer tensor so that seeds can be vmapped.

    >>> uniform(key(0), (2,))
    tensor([0.3990, 0.8805])
    """
    if isinstance(seed, Tensor) and seed.ndim == 0 and not seed.is_floating_point():
        return seed.to(device=device, dtype=torch.int64)
    seed = int(seed) if isinstance(seed, np.integer) else seed
    if not isinstance(seed, int) or not -(2**63) <= seed < 2**64:
        raise ValueError(f"key: seed must be one 64-bit integer, but is {seed!r}")
    return torch.full((), seed - 2**64 if seed >= 2**63 else seed, dtype=torch.int64, device=device)


def split(key: Tensor, n: int) -> Tensor:
    """Derive ``n`` independent keys, as a tensor ``[n]`` to unpack or to vmap over."""
    check_key("split", key)
    if not isinstance(n, int) or n < 0:
        raise ValueError(f"split: n must be a number of keys, but is {n!r}")
    return _join(_philox(key, n, _SPLIT))


def fold_in(key: Tensor, data: int | Tensor) -> Tensor:
    """Derive the key that belongs to a number, such as a step or a rank."""
    check_key("fold_in", key)
    refuse_dtensor("fold_in", "data", data)
    if isinstance(data, float) or (isinstance(data, Tensor) and data.is_floating_point()):
        raise ValueError(f"fold_in: data must be an integer, but is {data!r}")
    if isinstance(data, Tensor):
        data = cast(data, torch.int64)  # A vector's narrower dtype would win over the key's.
    # Hashing first keeps nearby seeds with nearby numbers from meeting.
    return _join(_philox(_join(_philox(key, 1, _FOLD))[0] ^ data, 1, _FOLD))[..., 0]


def uniform(
    key: Tensor,
    shape: Shape | Piece = (),
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> Tensor:
    """Draw from ``[0, 1)``, on ``device`` or else on the key's."""
    dtype = dtype or torch.get_default_dtype()
    bits = 1 - round(math.log2(torch.finfo(dtype).eps))
    return (_integers("uniform", key, shape, bits, device).to(wide(dtype)) / 2**bits).to(dtype)


def normal(
    key: Tensor,
    shape: Shape | Piece = (),
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> Tensor:
    """Draw from the standard normal distribution, on ``device`` or else on the key's."""
    dtype = dtype or torch.get_default_dtype()
    bits = 52 if dtype == torch.float64 else 23
    odd = 2 * _integers("normal", key, shape, bits, device) + (1 - 2**bits)  # Never at an end.
    return (math.sqrt(2) * (odd.to(wide(dtype)) / 2**bits).erfinv()).to(dtype)


def bernoulli(
    key: Tensor,
    p: float | Tensor = 0.5,
    shape: Shape | Piece | None = None,
    *,
    device: Device = None,
) -> Tensor:
    """Draw ``True`` with probability ``p``. The shape and device default to those of ``p``."""
    if isinstance(p, Tensor):
        refuse_dtensor("bernoulli", "p", p)
        shape = p.shape if shape is None else shape
        device = p.device if device is None else device
    elif not 0 <= p <= 1:
        raise ValueError(f"bernoulli: p must be from 0 to 1, but is {p}")
    draws = uniform(key, () if shape is None else shape, dtype=torch.float32, device=device)
    heads = draws < p
    if heads.shape != draws.shape:  # Its entries would share draws.
        raise ValueError(f"bernoulli: p must broadcast to {list(draws.shape)}; leave shape out")
    return heads


def randint(
    key: Tensor,
    shape: Shape | Piece,
    low: int | Tensor,
    high: int | Tensor,
    *,
    device: Device = None,
) -> Tensor:
    """Draw int64s from ``[low, high)``. The bounds broadcast to ``shape``.

    There may be up to 2^40 values to choose from, or any power of two up to 2^62.

    >>> randint(key(0), [4], 1, 7)
    tensor([6, 4, 2, 5])
    """
    for name, bound in ("low", low), ("high", high):
        if isinstance(bound, Tensor):
            Checker("randint").integer(name, bound)
            device = bound.device if device is None else device
        elif not isinstance(bound, (int, np.integer, torch.SymInt)):
            raise ValueError(f"randint: {name} is {bound!r}, but must be an integer")
    low, high = (cast(x, torch.int64) if isinstance(x, Tensor) else x for x in (low, high))
    draws, span = _integers("randint", key, shape, 62, device), high - low
    # Beyond these spans, the remainder would favour the lower values by more than 2^-22.
    is_even = (
        (high > low) & (span > 0) & (span <= 2**62) & ((span <= 2**40) | (span & span - 1 == 0))
    )
    if isinstance(span, Tensor):
        span = provided(span, torch.as_tensor(is_even), _BAD_SPAN).to(draws.device)
    elif not is_even:
        raise ValueError(_BAD_SPAN)
    result = draws % span + low
    if result.shape != draws.shape:  # Its entries would share draws.
        raise ValueError(f"randint: low and high must broadcast to {list(draws.shape)}")
    return result


def permutation(key: Tensor, x: int | Tensor, *, dim: int = 0, device: Device = None) -> Tensor:
    """Shuffle ``x`` along ``dim``. A number stands for ``arange(x)``.

    >>> permutation(key(0), 5)
    tensor([3, 4, 2, 1, 0])
    """
    if not isinstance(x, Tensor):
        if not isinstance(x, torch.SymInt):
            Checker("permutation").count("x", x, least=0)
        return _integers("permutation", key, [x], 62, device).argsort(stable=True)
    refuse_dtensor("permutation", "x", x)
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"permutation: x has shape {list(x.shape)}, with no axis {dim}")
    x = x.to(device=device)
    return x.index_select(dim, permutation(key, x.shape[dim], device=x.device))


def categorical(
    key: Tensor, logits: Tensor, shape: Shape | None = None, *, dim: int = -1
) -> Tensor:
    """Draw indices along ``dim``, with the probabilities ``logits.softmax(dim)``.

    ``shape`` defaults to the other axes of ``logits``, which must broadcast to it.

    >>> categorical(key(0), torch.tensor([0.0, -torch.inf, 1.0]), [6])
    tensor([2, 2, 0, 2, 2, 2])
    """
    check = Checker("categorical")
    check.floating("logits", logits)
    if not -logits.ndim <= dim < logits.ndim or logits.shape[dim] == 0:
        raise check.fail(f"logits has shape {list(logits.shape)}, with no choices along {dim}")
    logits = cast(logits.detach().movedim(dim, -1), wide(logits.dtype))
    shape = logits.shape[:-1] if shape is None else (shape,) if isinstance(shape, int) else shape
    bits, full = 52 if logits.dtype == torch.float64 else 23, (*shape, logits.shape[-1])
    odd = 2 * _integers("categorical", key, full, bits, logits.device) + 1  # Never at an end.
    gumbel = -(-(odd.to(logits.dtype) / 2 ** (bits + 1)).log()).log()
    best = logits.amax(-1, keepdim=True)  # Beside a large logit, the noise would be rounded away.
    scores = logits - provided(best, best.isfinite(), _NO_DISTRIBUTION) + gumbel
    if scores.shape != full:  # Its entries would share draws.
        raise check.fail(f"logits must broadcast to {list(full)}; leave shape out")
    return scores.argmax(-1)


def fan_in_normal(key: Tensor, shape: Sequence[int] | Piece, dtype: torch.dtype) -> Tensor:
    """Weights ``[..., out, in]`` that keep the variance of their input."""
    fan_in = (shape.whole if isinstance(shape, Piece) else shape)[-1]
    return (normal(key, shape, dtype=wide(dtype)) / math.sqrt(fan_in)).to(dtype)


def check_key(caller: str, key: object) -> None:
    refuse_dtensor(caller, "key", key)
    if not isinstance(key, Tensor) or key.dtype != torch.int64 or key.ndim != 0:
        seen = f"a {key.dtype} tensor {list(key.shape)}" if isinstance(key, Tensor) else repr(key)
        raise ValueError(f"{caller}: key is {seen}; pass one key from pm.key or pm.split")


def _join(words: Tensor) -> Tensor:
    """The first two words of the last axis as one int64."""
    return (words[..., 1].long() << 32) | (words[..., 0].long() & 0xFFFFFFFF)


def _integers(caller: str, key: Tensor, shape: Shape | Piece, bits: int, device: Device) -> Tensor:
    check_key(caller, key)
    if device is not None:
        key = key.to(device, non_blocking=key.is_cpu)
    size = 64 if bits > 31 else 32
    own = shape.shape if isinstance(shape, Piece) else (shape,) if isinstance(shape, int) else shape
    if isinstance(shape, Piece) and shape.starts is not None:
        words = _runs(key, shape.starts.to(key.device), shape.run, size)
    else:
        count = math.prod(own)
        words = _words(_philox(key, (count * size + 127) // 128, _DRAW), size)[:count]
    return ((words >> (size - bits)) & (2**bits - 1)).reshape(tuple(own))


def _words(blocks: Tensor, size: int) -> Tensor:
    return _join(blocks.reshape(-1, 2)) if size == 64 else blocks.flatten()


def _runs(key: Tensor, starts: Tensor, run: int, size: int) -> Tensor:
    """``[len(starts), run]`` of a key's words of ``size`` bits. Each start is a multiple of run."""
    per_block = 128 // size
    is_aligned = run % per_block == 0
    count = run // per_block + (0 if is_aligned else 2)
    blocks = (starts // per_block)[:, None] + torch.arange(count, device=key.device)
    words = _words(_philox_at(key, blocks.flatten(), _DRAW), size)
    words = words.reshape(len(starts), count * per_block)
    if is_aligned:
        return words
    return words.gather(1, (starts % per_block)[:, None] + torch.arange(run, device=key.device))
