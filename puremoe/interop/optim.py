"""The optimizers as subclasses of ``torch.optim.Optimizer``."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from puremoe.interop.shards import global_norm, local, local_grad, zeros_for
from puremoe.pure.optim import Optimizer, OptimizerState, adam, adamw, sgd
from puremoe.pure.optim.recipe import Scalar
from puremoe.pure.optim.state import SLOTS

__all__ = ["SGD", "Adam", "AdamW"]

Group = dict[str, Any]
State = dict[str, Tensor]  # One parameter's "step", and those of SLOTS that it needs.

_OPTIONS = {"state_dtype": None, "max_grad_norm": None, "skip_nonfinite": False, "offload": False}


class _Adapter(torch.optim.Optimizer):
    """Each step makes a pure optimizer from each group's present settings, and donates to it.

    torch counts steps for each parameter, and we count them for a whole tree. So parameters that
    have always stepped together, a *cohort*, share one ``"step"`` tensor and one call.
    """

    grad_norm: Tensor | None = None

    def __init__(self, params: ParamsT, settings: Group, options: Group) -> None:
        if unknown := options.keys() - _OPTIONS.keys():
            raise TypeError(
                f"{type(self).__name__}: there is no option {min(unknown)}; beside "
                f"{', '.join(settings)}, there are {', '.join(_OPTIONS)}"
            )
        super().__init__(params, settings | _OPTIONS | options)

    def _pure(self, group: Group) -> Optimizer:
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._pure(self.defaults | param_group)  # A bad setting fails now, and not in a step.
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients, and return what ``closure`` gave."""
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = self.param_groups
        grads = {p: local_grad(p) for g in groups for p in g["params"] if p.grad is not None}
        wants_norm = any(g["max_grad_norm"] is not None or g["skip_nonfinite"] for g in groups)
        self.grad_norm = global_norm(grads) if wants_norm else None
        for group in groups:
            pure = self._pure(group)
            for cohort in self._cohorts(group, grads):
                params, state = [*map(local, cohort)], _joined([self.state[p] for p in cohort])
                pure.step(
                    params, [grads[p] for p in cohort], state, donate=True, grad_norm=self.grad_norm
                )
        return loss

    def _cohorts(self, group: Group, grads: dict[Tensor, Tensor]) -> Iterator[list[Tensor]]:
        """Those that step now. Newcomers get a state, and those left out a count of their own."""
        if new := [p for p in group["params"] if p in grads and not self.state.get(p)]:
            self.state.update(self._initial(group, new))
        cohorts: dict[Tensor, list[Tensor]] = {}
        for p in group["params"]:
            if state := self.state.get(p):
                cohorts.setdefault(state["step"], []).append(p)
        for count, members in cohorts.items():
            stepping = [p for p in members if p in grads]
            if not stepping:
                continue
            if len(stepping) < len(members):
                own = count.clone()
                for p in stepping:
                    self.state[p]["step"] = own
            yield stepping

    def _initial(self, group: Group, cohort: list[Tensor]) -> dict[Tensor, State]:
        first = self._pure(group).init([local(p.detach()) for p in cohort])
        states = {p: {"step": first.count} for p in cohort}
        for slot in SLOTS:
            for p, zeros in zip(cohort, getattr(first, slot), strict=False):
                if isinstance(zeros, Tensor):
                    states[p][slot] = zeros_for(p, zeros)
        return states

    def state_dict(self) -> dict[str, Any]:
        """As in torch. Counts are copied apart, since some loaders fill them in one by one."""

        def part_counts(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            states = saved["state"].items()
            return saved | {"state": {i: s | {"step": s["step"].clone()} for i, s in states if s}}

        with self.register_state_dict_post_hook(part_counts, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch, which would however round the state to each parameter's dtype."""
        restored: dict[Tensor, State] = {}

        def withhold(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            sizes = [
                [len(g["params"]) for g in x] for x in (self.param_groups, saved["param_groups"])
            ]
            if sizes[0] == sizes[1]:  # Otherwise torch raises.
                for ours, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
                    restored.update(self._restored(ours["params"], theirs, saved["state"]))
            return saved | {"state": {}}

        # As the innermost hooks, these leave the user's own to see the state.
        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), True),
        ):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def _restored(
        self, params: list[Tensor], group: Group, saved: dict[Any, State]
    ) -> dict[Tensor, State]:
        caller = f"{type(self).__name__}.load_state_dict"
        if missing := self.defaults.keys() - group.keys() - {"differentiable"}:
            raise ValueError(
                f"{caller}: this is another optimizer's state; it has no {min(missing)}"
            )
        keys = {p: key for p, key in zip(params, group["params"], strict=True) if saved.get(key)}
        cohorts: dict[int, list[Tensor]] = {}
        for p, key in keys.items():
            cohorts.setdefault(int(saved[key]["step"]), []).append(p)
        states = {p: s for x in cohorts.values() for p, s in self._initial(group, x).items()}
        for p, state in states.items():
            found = saved[keys[p]]
            needed, given = ({name: [*x.shape] for name, x in s.items()} for s in (state, found))
            if needed != given:
                raise ValueError(
                    f"{caller}: parameter {keys[p]}, of {p.dtype}, needs {needed} but has {given}"
                )
            for name, value in state.items():
                value.copy_(found[name])
        return states


def _joined(states: list[State]) -> OptimizerState:
    """A cohort's state as the pure step takes it, in the same memory."""

    def column(slot: str) -> Any:
        values = [local(state[slot]) if slot in state else () for state in states]
        return values if any(slot in state for state in states) else ()

    count = states[0]["step"]
    mu, nu, residual = map(column, SLOTS)
    return OptimizerState(count, mu, nu, residual, count.new_empty((), dtype=torch.float32))


def _common(group: Group) -> Group:
    return {name: group[name] for name in ("lr", "weight_decay", *_OPTIONS)}


class Adam(_Adapter):
    """``adam`` in the place of ``torch.optim.Adam``, whose first arguments it takes.

    Args:
        options: ``state_dtype``, ``max_grad_norm``, ``skip_nonfinite`` and ``offload``, as in
            ``adamw``. The norm is that of all groups and ranks together.

    Attributes:
        grad_norm: The last step's norm before clipping, if it clipped or might have skipped.
    """

    _make = staticmethod(adam)

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 0.0,
        **options: Any,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings, options)

    def _pure(self, group: Group) -> Optimizer:
        b1, b2 = group["betas"]
        return self._make(b1=b1, b2=b2, eps=group["eps"], **_common(group))


class AdamW(Adam):
    """``adamw`` in the place of ``torch.optim.AdamW``. The arguments are those of ``Adam``.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = AdamW([weight], lr=0.1, weight_decay=0.0)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.9000, 0.9000])
    """

    _make = staticmethod(adamw)

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 0.01,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, **options)


class SGD(_Adapter):
    """``sgd`` in the place of ``torch.optim.SGD``. The options are those of ``Adam``."""

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        momentum: Scalar = 0.0,
        *,
        weight_decay: Scalar = 0.0,
        **options: Any,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, settings, options)

    def _pure(self, group: Group) -> Optimizer:
        return sgd(momentum=group["momentum"], **_common(group))
