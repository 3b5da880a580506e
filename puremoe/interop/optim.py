"""The optimizers as subclasses of ``torch.optim.Optimizer``."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from puremoe.interop.cohorts import Cohorts, State, fitted
from puremoe.interop.shards import global_norm, local, local_grad, on_whole_matrices
from puremoe.pure.checks import Checker
from puremoe.pure.optim import Optimizer, adam, adamw, muon, sgd
from puremoe.pure.optim.muon import decays, halves, is_hidden
from puremoe.pure.optim.rules import Scalar
from puremoe.pure.optim.state import SLOTS

__all__ = ["SGD", "Adam", "AdamW", "Muon", "clip_grad_norm_"]

Group = dict[str, Any]

_OPTIONS = {"state_dtype": None, "max_grad_norm": None, "skip_nonfinite": False, "offload": False}
_SCALES = {"original": "shape", "match_rms_adamw": "adamw"}
_UNSUPPORTED = "amsgrad", "dampening", "maximize", "nesterov"  # A group may hold any other key.


class _Adapter(torch.optim.Optimizer):
    """Each step makes a pure optimizer from each group's present settings, and donates to it."""

    grad_norm: Tensor | None = None

    # Of the optimizer in torch that this one stands for: a setting that none of torch's others
    # has, and our name for each entry of its state.
    _torch_setting: ClassVar[str]
    _torch_slots: ClassVar[dict[str, str]]

    def __init__(self, params: ParamsT, settings: Group, options: Group) -> None:
        if unknown := options.keys() - _OPTIONS.keys():
            raise TypeError(
                f"{type(self).__name__}: there is no option {min(unknown)}; beside "
                f"{', '.join(settings)}, there are {', '.join(_OPTIONS)}"
            )
        super().__init__(params, settings | _OPTIONS | options)

    def _pure(self, group: Group) -> Optimizer:
        raise NotImplementedError

    def _parts(self, group: Group) -> list[tuple[Optimizer, list[Tensor]]]:
        """The group's parameters, with the pure optimizer for each."""
        return [(self._pure(group), group["params"])]

    @cached_property
    def _cohorts(self) -> Cohorts:
        """Made on first use, since a copy or a pickle of an optimizer leaves it out."""
        return Cohorts()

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
        for group, (pure, params) in [(x, part) for x in groups for part in self._parts(x)]:
            momentum = group.get("momentum")
            needs = (
                group["state_dtype"],
                group["offload"],
                torch.is_tensor(momentum) or bool(momentum),
            )
            own = {p: grads[p] for p in params if p in grads}
            self._cohorts.step(pure, needs, own, self.state, self.grad_norm)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state or that of torch's optimizer, without rounding it as torch would."""
        restored: dict[Tensor, State] = {}

        def withhold(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            sizes = [
                [len(g["params"]) for g in x] for x in (self.param_groups, saved["param_groups"])
            ]
            if sizes[0] != sizes[1]:
                return saved  # For torch to refuse.
            groups = [*map(self._completed, self.param_groups, saved["param_groups"])]
            states = {key: self._renamed(state) for key, state in saved["state"].items()}
            for ours, theirs in zip(self.param_groups, groups, strict=True):
                restored.update(self._restored(ours, theirs, states))
            return saved | {"param_groups": groups, "state": {}}

        # As the innermost hooks, these leave the user's own to see the state.
        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), True),
        ):
            super().load_state_dict(state_dict)

    def _completed(self, ours: Group, saved: Group) -> Group:
        """A group of torch's lacks our options, which therefore stay as they are."""
        if self._torch_setting not in saved:
            return saved
        return {name: ours[name] for name in (*_OPTIONS, *self.defaults) if name in ours} | saved

    def _renamed(self, state: State) -> State:
        """Older versions of torch's SGD keep ``None`` for a momentum that they do not use."""
        slots = self._torch_slots
        return {slots.get(k, k): x for k, x in state.items() if x is not None or k not in slots}

    @torch.no_grad()
    def _restored(self, ours: Group, group: Group, saved: dict[Any, State]) -> dict[Tensor, State]:
        caller = f"{type(self).__name__}.load_state_dict"
        if missing := self.defaults.keys() - group.keys() - {"differentiable"}:
            raise ValueError(
                f"{caller}: this is another optimizer's state; it has no {min(missing)}"
            )
        parts = self._parts(ours | group | {"params": ours["params"]})
        pures, states = {p: pure for pure, params in parts for p in params}, {}
        for p, key in zip(ours["params"], group["params"], strict=True):
            if not (found := saved.get(key)):
                continue
            # Wrappers keep entries of their own here, such as an average of the weights.
            others = {name: x for name, x in found.items() if name not in ("step", *SLOTS)}
            states[p] = state = {
                name: x.to(p.device, copy=True) if isinstance(x, Tensor) else deepcopy(x)
                for name, x in others.items()
            }
            if len(others) == len(found):
                continue
            for slot, value in found.items():
                if slot in SLOTS and value.shape != p.shape:
                    raise ValueError(
                        f"{caller}: parameter {key} has shape {[*p.shape]}, but its {slot} has "
                        f"{[*value.shape]}"
                    )
            state |= fitted(pures[p], p, found)
            if "nu" in state and (missing := {"step", "mu", "nu"} - found.keys()):
                raise ValueError(f"{caller}: the state of parameter {key} has no {min(missing)}")
            if "mu" in found and "mu" not in state:  # Its factor is zero for now.
                state["mu"] = found["mu"].clone()
        return states


@torch.no_grad()
def clip_grad_norm_(params: Iterable[Tensor], max_norm: float) -> Tensor:
    """``torch.nn.utils.clip_grad_norm_``, for any mix of tensors and DTensors on any meshes.

    All ranks make the call, and get the norm of the whole gradients before clipping.
    """
    Checker("clip_grad_norm_").amount("max_norm", max_norm)
    params = [p for p in ([params] if isinstance(params, Tensor) else params) if p.grad is not None]
    norm = global_norm({p: local_grad(p) for p in params})
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for grad in [local(p.grad) for p in params]:
        grad.mul_(factor.to(grad.device))
    return norm


def _common(group: Group) -> Group:
    for name in _UNSUPPORTED:
        if group.get(name):
            raise ValueError(f"a group sets {name}, which puremoe's optimizers do not have")
    settings = {name: group[name] for name in ("lr", "weight_decay", *_OPTIONS)}
    if isinstance(lr := settings["lr"], float) and -1e-12 < lr < 0:
        settings["lr"] = 0.0  # torch's LinearLR can miss zero by a rounding error.
    return settings


class Adam(_Adapter):
    """``adam`` in the place of ``torch.optim.Adam``, whose first arguments it takes.

    Args:
        options: ``state_dtype``, ``max_grad_norm``, ``skip_nonfinite`` and ``offload``, as in
            ``adamw``. The norm is that of all groups and ranks together.

    Attributes:
        grad_norm: The last step's norm before clipping, if it clipped or might have skipped.
    """

    _is_decoupled = False
    _torch_setting = "amsgrad"
    _torch_slots: ClassVar = {"exp_avg": "mu", "exp_avg_sq": "nu"}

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
        super().__init__(params, settings | {"decoupled_weight_decay": self._is_decoupled}, options)

    def _pure(self, group: Group) -> Optimizer:
        b1, b2 = group["betas"]
        # As in torch, Adam becomes AdamW on loading that one's state, but not the reverse.
        make = adamw if self._is_decoupled or group["decoupled_weight_decay"] else adam
        return make(b1=b1, b2=b2, eps=group["eps"], **_common(group))


class AdamW(Adam):
    """``adamw`` in the place of ``torch.optim.AdamW``. The arguments are those of ``Adam``.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = AdamW([weight], lr=0.1, weight_decay=0.0)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.9000, 0.9000])
    """

    _is_decoupled = True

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

    _torch_setting = "dampening"
    _torch_slots: ClassVar = {"momentum_buffer": "mu"}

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


class Muon(_Adapter):
    """The recipe of ``muon_adamw``, with the arguments of ``torch.optim.Muon``.

    Pass ``model.named_parameters()``. Without names every matrix takes Muon, even an embedding.

    Args:
        adjust_lr_fn: Unlike torch's, it defaults to the scale at which AdamW can share the rate.
        betas: AdamW's.
        gated: As for ``muon_adamw``.
        options: ``state_dtype``, ``max_grad_norm`` and ``skip_nonfinite``, as for ``Adam``.
    """

    _torch_setting = "ns_steps"
    _torch_slots: ClassVar = {"momentum_buffer": "mu"}

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        weight_decay: Scalar = 0.1,
        momentum: Scalar = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: Scalar = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
        *,
        betas: tuple[Scalar, Scalar] = (0.9, 0.95),
        gated: bool = True,
        **options: Any,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "eps": eps}
        iteration = {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "gated": gated}
        # torch's schedulers would cycle a setting called betas, and leave the momentum alone.
        others = {"nesterov": nesterov, "adjust_lr_fn": adjust_lr_fn, "adamw_betas": betas}
        super().__init__(params, settings | iteration | others, options)

    def _pure(self, group: Group, parts: int = 1) -> Optimizer:
        check, settings = Checker("Muon"), _common(group | {"nesterov": False})
        check.one_of("adjust_lr_fn", group["adjust_lr_fn"] or "original", _SCALES)
        check.count("ns_steps", group["ns_steps"])
        if settings.pop("offload"):
            raise check.fail("offload is only for Adam and SGD")
        return muon(
            scale=_SCALES[group["adjust_lr_fn"] or "original"],
            coefficients=[group["ns_coefficients"]] * group["ns_steps"],
            parts=parts,
            **{name: group[name] for name in ("momentum", "nesterov", "eps")},
            **settings,
        )

    def _parts(self, group: Group) -> list[tuple[Optimizer, list[Tensor]]]:
        params, (b1, b2) = group["params"], group["adamw_betas"]
        rest: dict[bool, list[Tensor]] = {}
        hidden: dict[int, list[Tensor]] = {}
        for p, name in zip(params, group.get("param_names") or [""] * len(params), strict=True):
            if is_hidden(names := name.lower().split("."), p):
                hidden.setdefault(halves(names, p) if group["gated"] else 1, []).append(p)
            else:
                rest.setdefault(decays(names, p), []).append(p)
        settings = _common(group | {"nesterov": False})
        parts = [(adamw(b1=b1, b2=b2, decay_mask=x, **settings), own) for x, own in rest.items()]
        for count, own in hidden.items():
            pure = self._pure(group, count)
            parts += [(on_whole_matrices(pure, p), [p]) for p in own]
        return parts
