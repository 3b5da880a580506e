"""An activation's derivatives, as autograd takes them: a kink has the slope that torch gives it."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import torch
from torch import Tensor

from puremoe.kernels.activations import Activation, Code, run
from puremoe.pure import internals
from puremoe.pure.activations.lowering import KNOWN, lowered
from puremoe.pure.activations.recording import Decomposing, Recorder, UntraceableError


def as_text(alternates: bool, calls: Code) -> str:
    """What ``kernels.activations.parse`` reads, from what ``record`` gave."""
    text, refusal = _described(alternates, calls)
    if refusal:
        raise UntraceableError(refusal)
    return text


@lru_cache(256)
def _described(alternates: bool, calls: Code) -> tuple[str, str]:
    # A new thread is outside all of the caller's transforms, modes and hooks.
    with ThreadPoolExecutor(1) as thread, torch.autograd.set_detect_anomaly(False):
        try:
            return json.dumps(thread.submit(_activation, alternates, calls).result()), ""
        except (UntraceableError, RuntimeError) as error:  # torch lacks some second derivatives.
            return "", str(error)


def _activation(alternates: bool, calls: Code) -> Activation:
    like = torch.empty(0, dtype=torch.float64, device="cpu")
    with Recorder(like, calls.parts, 5) as recorder:
        parts = [x.requires_grad_() for x in _parts(recorder)]
        # Autograd detaches what it saves, so only this kind of detach is a step.
        (hidden,) = run(calls, parts, partial(recorder.step, "detach"))
        slopes = _slopes(hidden, parts)
        curves = [x for slope in slopes for x in _slopes(slope, parts)]
        calls = recorder.code([hidden, *slopes, *curves])
    with Decomposing(like, calls.parts, 5) as recorder:
        recorder.known = KNOWN
        simple = recorder.code(run(calls, _parts(recorder)))
    return Activation(alternates, calls, *lowered(simple))


def _parts(recorder: Recorder) -> list[Tensor]:
    return [recorder.probe([[i]], recorder.dtype) for i in range(recorder.parts)]


def _slopes(y: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    found = internals.pulled_back(y, torch.ones_like(y), parts) if y.requires_grad else ()
    return [torch.zeros_like(y) if x is None else x for x in found or [None] * len(parts)]
