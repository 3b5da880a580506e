"""Listening to a model's routers, and making them repeat what they chose before."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker
from transformers import PreTrainedModel

from puremoe.interop.transformers.families import FAMILIES, known_blocks
from puremoe.interop.transformers.parts import Parts
from puremoe.kernels.precision import cast
from puremoe.pure.assertion import provided
from puremoe.pure.checks import Checker
from puremoe.pure.routers.published import SparseMixer
from puremoe.pure.routers.routing import Routing, masked
from puremoe.pure.routers.scoring import Scoring, prepare
from puremoe.pure.severed import guarded, is_severing

_check = Checker("record_routing")
_NO_SUCH_EXPERT = "record_routing: replay names an expert that the layer does not have"
_OTHER_WEIGHTS = (
    "record_routing: a router does not weigh its choices as its family does, so they cannot be "
    "replayed. Has it been replaced, or does a hook change its output?"
)


@dataclass
class _Pass:
    """Where the model has got to."""

    routings: list[Routing]
    calls: int = 0
    mask: Any = None  # The attention mask that it was given.
    tokens: Sequence[int] = ()  # The token axes of the present block's input.
    is_checkpointed: bool = False  # By transformers, so that we will see the layer run again.


class Recorder:
    def __init__(self, model: nn.Module, replay: Sequence[Routing | Tensor] | None) -> None:
        if isinstance(replay, (Routing, Tensor)):
            raise _check.fail("replay must be a list, with an entry for each call of a layer")
        self._model, self._replay = model, None if replay is None else [*replay]
        self._blocks = known_blocks(_check, f"this {type(model).__name__}", model)
        self._now, self._is_listening = _Pass([]), False
        for parts in self._blocks:
            if getattr(parts.experts, "_is_expert_parallel", False):
                raise _check.fail("transformers' expert parallelism renumbers the choices")

    @contextmanager
    def recording(self) -> Iterator[list[Routing]]:
        with self._listening():
            yield self._now.routings
        if self._replay is not None and self._now.calls < len(self._replay):
            raise _check.fail(
                f"replay has {len(self._replay)} entries, but layers with experts were called "
                f"{self._now.calls} times"
            )

    @contextmanager
    def _listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._is_listening:
                # Code that is already compiled would not see the hooks.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                self._is_listening = True
                stack.callback(setattr, self, "_is_listening", False)
                self._attach(stack)
            yield

    def _attach(self, stack: ExitStack) -> None:
        undo = stack.enter_context
        for parts in self._blocks:
            undo(parts.block.register_forward_pre_hook(self._note_tokens, with_kwargs=True))
            undo(parts.router.register_forward_hook(partial(self._hear, parts)))
        for module in self._model.modules():
            if isinstance(module, PreTrainedModel) and self._holds_blocks(module):
                undo(module.register_forward_pre_hook(self._note_mask, with_kwargs=True))
                undo(module.register_forward_hook(self._forget_mask, always_call=True))
            if checkpoint := getattr(module, "_gradient_checkpointing_func", None):
                stack.callback(setattr, module, "_gradient_checkpointing_func", checkpoint)
                module._gradient_checkpointing_func = partial(self._checkpoint, checkpoint)  # type: ignore[assignment]

    def _holds_blocks(self, model: nn.Module) -> bool:
        blocks = {parts.block for parts in self._blocks}
        return not blocks.isdisjoint(model.modules())

    def _note_tokens(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        self._now.tokens = (args or [*kwargs.values()])[0].shape[:-1]

    def _note_mask(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
        if isinstance(mask := given.get("attention_mask"), Tensor) and mask.ndim == 2:
            self._now.mask = mask

    def _forget_mask(self, *_: Any) -> None:
        self._now.mask = None

    def _checkpoint(self, checkpoint: Any, layer: Callable[..., Any], *args: Any) -> Any:
        """The backward pass runs the layer again, perhaps after the ``with``, and must match."""
        start = replace(self._now, is_checkpointed=True)

        def run(*inputs: Any) -> Any:
            outer, is_rerun = self._now, _in_backward()
            self._now = replace(start, routings=[] if is_rerun else outer.routings)
            try:
                with self._listening():
                    return layer(*inputs)
            finally:
                outer.calls = outer.calls if is_rerun else self._now.calls
                self._now = outer

        return checkpoint(run, *args)

    def _hear(self, parts: Parts, module: nn.Module, args: Any, output: Any) -> Any:
        family, now, is_rerun = FAMILIES[parts.family], self._now, _in_backward()
        router = family.router(parts)
        logits, weights, experts = _read(parts, output)
        if self._replay is not None:
            if (is_rerun or is_severing()) and not now.is_checkpointed:
                raise _check.fail(
                    "a checkpoint other than transformers' own would not repeat the replay; use "
                    "the model's activation_checkpointing_enable or gradient_checkpointing_enable"
                )
            chosen = self._next_choices(parts, experts, logits.shape[-1])
            weights, experts = _reweighed(router, logits, weights, experts, chosen), chosen
            output = _written(output, weights, experts)
        # In a second run too, since a checkpoint expects the same operations.
        routing = _routing(router, logits, weights, family.scale(parts), experts, now)
        if now.is_checkpointed or not is_rerun:
            now.routings.append(routing)
            now.calls += 1
        return output

    def _next_choices(self, parts: Parts, own: Tensor, count: int) -> Tensor:
        assert self._replay is not None
        if (call := self._now.calls) >= len(self._replay):
            raise _check.fail(
                f"replay has {len(self._replay)} entries, and none is left for layer {parts.layer}"
            )
        entry = self._replay[call]
        experts = entry.experts if isinstance(entry, Routing) else entry
        _check.integer(f"replay[{call}]", experts, (*self._now.tokens, own.shape[-1]))
        # A copy, as autograd cannot keep what was recorded in inference mode.
        experts = experts.to(own, copy=True).reshape(own.shape)
        return provided(experts, (experts >= 0) & (experts < count), _NO_SUCH_EXPERT)


def _in_backward() -> bool:
    return ModuleTracker().is_bw


def _read(parts: Parts, output: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A router's logits ``[T, E]``, and its weights and choices ``[T, K]``."""
    if parts.family == "llama4":  # It has a weight for every expert, zero if not chosen.
        weights, logits = output
        experts = weights.topk(parts.top_k).indices
        return logits, weights.gather(-1, experts), experts
    kinds = [x.is_floating_point() for x in output] if isinstance(output, tuple) else []
    if kinds != [True, True, False]:
        raise _check.fail(
            f"{type(parts.router).__name__} does not give its logits, weights and choices, and so "
            "cannot be recorded"
        )
    return output


def _written(output: tuple[Tensor, ...], weights: Tensor, experts: Tensor) -> tuple[Tensor, ...]:
    """A router's output with other choices."""
    if len(output) == 2:
        return torch.zeros_like(output[0]).scatter(-1, experts, weights), output[1]
    return output[0], weights, experts


def _reweighed(
    router: Scoring, logits: Tensor, weights: Tensor, own: Tensor, chosen: Tensor
) -> Tensor:
    """The weights for ``chosen``, by a rule that gives the router's ``weights`` for its ``own``."""
    if isinstance(router, SparseMixer):
        raise _check.fail("Phi's weights follow from how it chose, so it cannot be replayed")
    rounding = max(1e-2, *(8 * torch.finfo(x.dtype).eps for x in (logits, weights)))
    logits = prepare(_check.caller, logits, None, None)
    ours = router.route(logits.detach(), own, None).weights
    differs = (ours - weights.detach()).abs() > rounding * ours.abs().amax(-1, True)
    chosen = provided(chosen, ~differs, _OTHER_WEIGHTS)
    return cast(router.route(logits, chosen, None).weights, weights.dtype)


def _routing(
    router: Scoring, logits: Tensor, weights: Tensor, scale: float, experts: Tensor, now: _Pass
) -> Routing:
    logits, weights, experts = (x.reshape(*now.tokens, -1) for x in (logits, weights, experts))
    real = torch.ones(now.tokens, dtype=torch.bool, device=logits.device)
    if now.mask is not None:  # With a cache, it covers the earlier tokens too.
        real = now.mask[:, -now.tokens[-1] :].to(real)
    # Many routers leave their choices in no order.
    order = logits.gather(-1, experts).argsort(dim=-1, descending=True, stable=True)
    logits = prepare(_check.caller, logits, real, None)
    routing = router.route(logits, experts.gather(-1, order), real)
    weights = cast(weights.gather(-1, order), logits.dtype) * scale
    return routing._replace(weights=guarded(masked(weights, real)))
