"""What a layer is made of, and its parameters."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from puremoe.kernels.precision import FLOATS
from puremoe.pure import keys, tree
from puremoe.pure.activations.fusing import GATED, NAMES
from puremoe.pure.checks import Checker
from puremoe.pure.reprs import as_call
from puremoe.pure.routers.capacity import Capacity, as_capacity
from puremoe.pure.routers.gates import Gate, LinearGate
from puremoe.pure.routers.routing import Router, traits_of
from puremoe.pure.sharding.pieces import piece_of
from puremoe.pure.sharding.specs import P, leaf_specs
from puremoe.pure.tree import Tree

Params = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Gated:
    """Your own gated activation: ``up`` is ``parts`` times as wide, and ``f`` gets the parts.

    >>> swiglu = Gated(lambda gate, up: torch.nn.functional.silu(gate) * up)
    """

    f: Callable[..., Tensor]
    parts: int = 2

    __repr__ = as_call

    def __post_init__(self) -> None:
        Checker("Gated").count("parts", self.parts)

    def __call__(self, pre: Tensor) -> Tensor:
        return self.f(*pre.chunk(self.parts, -1))


@dataclass(frozen=True)
class MoEConfig:
    """The shape and rules of a layer. It holds no parameters.

    Args:
        dim: The model's width ``D``.
        hidden: Each expert's width ``H``.
        num_experts: ``E``.
        router: ``TopK`` or another callable ``(logits, *, mask, bias, key) -> Routing``.
        activation: ``"swiglu"``, ``"geglu"``, ``"reglu"``, ``"relu"``, ``"relu2"`` (squared),
            ``"gelu"`` or ``"silu"``; or any elementwise function, or ``Gated``. All are fused.
        capacity: A ``Capacity``, a number of slots for each expert, or ``None`` to drop nothing.
        gate: ``LinearGate``, ``CosineGate``, or your own ``(params["router"], x) -> logits``.
        expert_bias: Give the experts ``up_bias`` and ``down_bias``.
        weighting: Apply the routing weights ``"after"`` the experts, or ``"before"``.
        shared_hidden: The total width of shared experts, which every token goes through.
        shared_gate: Scale the shared experts' output by a sigmoid of the token.
        expert_fn: Your own experts, ``(params["experts"], rows [R, D], sizes [E]) -> [R, D]``.
        null_experts: How many more outputs the gate has, for experts that give zero at no cost.
            Their numbers follow the real ones'.
        budget: Rows for the average token, for a router that lists more experts than it chooses.
            If there are more choices than that, all tokens' last ones are dropped first.
        precision: ``"fp8"`` rounds both operands of the routed experts' six products to 8 bits.
    """

    dim: int
    hidden: int
    num_experts: int
    router: Router
    activation: str | Callable[[Tensor], Tensor] = "swiglu"
    capacity: Capacity | int | None = None
    _: KW_ONLY
    gate: Gate = field(default_factory=LinearGate)
    expert_bias: bool = False
    weighting: str = "after"
    shared_hidden: int = 0
    shared_gate: bool = False
    expert_fn: Callable[[Any, Tensor, Tensor], Tensor] | None = None
    null_experts: int = 0
    budget: float | None = None
    precision: str | None = None

    __repr__ = as_call

    def __post_init__(self) -> None:
        check = Checker("MoEConfig")
        for name in "dim", "hidden", "num_experts":
            check.count(name, getattr(self, name))
        check.count("shared_hidden", self.shared_hidden, least=0)
        check.count("null_experts", self.null_experts, least=0)
        if self.budget is not None:
            check.amount("budget", self.budget)
        check.one_of("weighting", self.weighting, ("after", "before"))
        if not callable(self.activation):
            check.one_of("activation", self.activation, NAMES)
        if self.capacity is not None:
            as_capacity("MoEConfig", self.capacity)
        if self.shared_gate and not self.shared_hidden:
            raise check.fail("shared_gate is set, but shared_hidden is 0; give it a width")
        if not callable(self.router) or isinstance(self.router, type):
            raise check.fail(f"router is {self.router!r}; pass a router, such as TopK(2)")
        if (check_experts := traits_of(self.router).check) is not None:
            check_experts(self.gate_outputs)
        if self.precision is not None:
            check.one_of("precision", self.precision, ("fp8",))
            if self.expert_fn or self.weighting != "after" or traits_of(self.router).slots:
                raise check.fail('fp8 takes neither expert_fn, nor Soft, nor weighting="before"')
        if traits_of(self.router).slots:
            if self.capacity is not None or self.weighting != "after":
                raise check.fail("Soft takes neither a capacity nor a weighting; leave them out")
            if self.null_experts or self.budget is not None:
                raise check.fail("Soft takes neither null experts nor a budget; leave them out")

    @property
    def parts(self) -> int:
        """How many columns of ``up`` make one hidden unit."""
        if isinstance(self.activation, str):
            return 2 if self.activation in GATED else 1
        return self.activation.parts if isinstance(self.activation, Gated) else 1

    @property
    def gate_outputs(self) -> int:
        return self.num_experts * (traits_of(self.router).slots or 1) + self.null_experts


def expert_shapes(config: MoEConfig, count: int = 0, hidden: int = 0) -> Shapes:
    """Of all the experts, or of a shard with only ``count`` of them and ``hidden`` units."""
    count, hidden = count or config.num_experts, hidden or config.hidden
    width = config.parts * hidden
    shapes: Shapes = {"up": (count, width, config.dim), "down": (count, config.dim, hidden)}
    if config.expert_bias:
        shapes["up_bias"], shapes["down_bias"] = (count, width), (count, config.dim)
    return shapes


def shared_shapes(config: MoEConfig) -> Shapes:
    hidden = config.shared_hidden
    shapes: Shapes = {"up": (config.parts * hidden, config.dim), "down": (config.dim, hidden)}
    if config.shared_gate:
        shapes["gate"] = (1, config.dim)
    return shapes


def init_moe(
    key: Tensor,
    config: MoEConfig,
    *,
    dtype: torch.dtype | None = None,
    device: keys.Device = None,
    specs: Tree = None,
) -> Params:
    """Draw a layer's parameters: normal with variance ``1 / fan_in``, and zero biases.

    Args:
        key: From ``key`` or ``split``.
        config: The layer.
        dtype: By default, torch's default dtype.
        device: By default, the key's device.
        specs: Inside ``shard_map``: draw only this rank's shards under these specs. They have the
            bits that one device would have drawn.

    Returns:
        ``{"router": {"weight": [E, D]}, "experts": {"up": [E, 2H, D], "down": [E, D, H]}}``, with
        the gate half of ``up`` first, or ``[E, H, D]`` for an activation with no gate. The config
        may add biases and ``"shared"``.

    >>> init_moe(key(0), MoEConfig(8, 16, 4, TopK(2)))["experts"]["up"].shape
    torch.Size([4, 32, 8])
    """
    keys.check_key("init_moe", key)
    kind = dtype or torch.get_default_dtype()
    if kind not in FLOATS:
        raise ValueError(f"init_moe: dtype is {kind}; use float64, float32, float16 or bfloat16")
    children = keys.split(key if device is None else key.to(device), 3)

    init_gate = getattr(config.gate, "init", LinearGate().init)
    gate = init_gate(children[0], config.dim, config.gate_outputs, kind)
    groups = {"experts": expert_shapes(config)}
    if config.shared_hidden:
        groups["shared"] = shared_shapes(config)

    def draw(key: Tensor, name: str, shape: tuple[int, ...], spec: P) -> Tensor:
        piece = piece_of(shape, spec)
        if name.endswith("bias"):
            return key.new_zeros(piece.shape, dtype=kind)
        return keys.fan_in_normal(key, piece, kind)

    def cut(x: Tensor, spec: P) -> Tensor:
        return piece_of(x.shape, spec).of(x) if spec.dims else x

    outline = {"router": gate, **{group: dict.fromkeys(its, 0) for group, its in groups.items()}}
    each = leaf_specs("init_moe", specs, outline, "params")
    cuts = tree.unflatten(tree.flatten(outline)[1], each)
    # A gate is small, and only its own init knows how it is drawn.
    params = {"router": gate if specs is None else tree.map(cut, gate, cuts["router"])}
    for child, (group, shapes) in enumerate(groups.items(), 1):
        params[group] = {
            name: draw(keys.fold_in(children[child], i), name, shape, cuts[group][name])
            for i, (name, shape) in enumerate(shapes.items())
        }
    return params
