"""The layer as a ``torch.nn.Module``."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from puremoe.interop import balancing, parts, randomness, trainables
from puremoe.interop.marking import mark_loss
from puremoe.interop.parts import Part
from puremoe.interop.shards import laid_out_as
from puremoe.interop.spread import Spread
from puremoe.pure import internals, tree
from puremoe.pure.checks import Checker
from puremoe.pure.layer import losses
from puremoe.pure.layer.auxiliary import carried
from puremoe.pure.layer.config import MoEConfig, Params, init_moe
from puremoe.pure.layer.moe import moe
from puremoe.pure.layer.parallel import Parallel
from puremoe.pure.layer.renumbered import is_marked, mark
from puremoe.pure.layer.statistics import demand, moved_bias
from puremoe.pure.routers.routing import Router, Routing, checked, is_fused
from puremoe.pure.routers.steered import Steered
from puremoe.pure.sharding.mesh import Axis, frames
from puremoe.pure.weights import fixed_leaves

__all__ = ["MoE", "distribute", "mark_loss"]

_check = Checker("MoE")


class MoE(nn.Module):
    """``moe`` with its parameters, named by their paths: ``router.weight``, ``experts.up``...

    Args:
        params: From ``init_moe``, ``upcycle`` or ``load_block``. The module shares their memory.
            With ``None`` it draws them from torch's generator.
        config: The layer. A loaded block's balancing bias is copied to the buffer ``bias``.
        drop_in: Return the output alone, as an MLP does, and not ``(y, routing)``.
        balance_loss: In training, add so much of ``balance_loss`` to the loss that ``mark_loss``
            was given,
        z_loss: and so much of ``z_loss``.
        bias_rate: Keep a balancing bias, and move it by so much at each step of the optimizer.

    >>> config = MoEConfig(dim=8, hidden=16, num_experts=4, router=TopK(2))
    >>> layer = MoE(init_moe(key(0), config), config)
    >>> y, routing = layer(torch.ones(3, 8))
    >>> list(layer.state_dict())
    ['experts.down', 'experts.up', 'router.weight']
    """

    bias: Tensor | None
    _version = 2  # Of the state_dict. The first had none of a config's modules and parameters.

    # These also serve a module that was pickled without them.
    drop_in, balance_loss, z_loss, bias_rate = False, 0.0, 0.0, 0.0
    _trainables: tuple[trainables.Path, ...] = ()
    _spread: Spread | None = None
    _tally: Tensor | None = None  # Its gradient is how often each expert was chosen since a step.

    def __init__(
        self,
        params: Params | None,
        config: MoEConfig,
        *,
        drop_in: bool = False,
        balance_loss: float = 0.0,
        z_loss: float = 0.0,
        bias_rate: float = 0.0,
    ) -> None:
        super().__init__()
        _require_config(config)
        self.drop_in, self.bias_rate = drop_in, bias_rate
        self.balance_loss, self.z_loss = balance_loss, z_loss
        for name in "balance_loss", "z_loss", "bias_rate":
            _check.amount(name, getattr(self, name))
        self._register(init_moe(randomness.new_key(), config) if params is None else params)
        self.register_buffer("bias", None)
        self.config = config
        if bias_rate:
            self._clear_tally()
            balancing.enrol(self)

    def _register(self, params: Params) -> None:
        leaves, structure = tree.flatten(params)
        if any(fixed_leaves(params)):
            raise _check.fail(
                "packed and adapted weights are for moe; merge_lora or dequantize them"
            )
        names = [".".join(map(str, path)) for path in structure.paths()]
        self._names = tree.unflatten(structure, names)
        tied: dict[Tensor, nn.Parameter] = {}
        for name, path, leaf in zip(names, tree.paths(params, "params"), leaves, strict=True):
            _check.floating(path, leaf)
            parameter = leaf if isinstance(leaf, nn.Parameter) else nn.Parameter(leaf)
            *parents, last = name.split(".")
            reduce(_child, parents, self).register_parameter(last, tied.setdefault(leaf, parameter))

    @property
    def config(self) -> MoEConfig:
        """The layer, with the module's present ``bias`` if it has one."""
        config = self._own_config()
        if self.bias is None:
            return config
        return replace(config, router=Steered(config.router, self.bias))

    @config.setter
    def config(self, config: MoEConfig) -> None:
        _require_config(config)
        if isinstance(router := config.router, Steered):
            # A copy: one config may serve many layers, and each loads and updates its own bias.
            config, self.bias = replace(config, router=router.router), router.bias.clone()
        elif not self.bias_rate and self._tally is None:
            self.bias = None
        elif self.bias is None:
            self.bias = next(self.parameters()).new_zeros(config.gate_outputs, dtype=torch.float32)
        for path in self._trainables:
            delattr(self, trainables.child_name(path))
        found = dict(trainables.find(config))
        for path, value in found.items():
            setattr(self, trainables.child_name(path), value)
        self._config, self._trainables = config, tuple(found)

    @property
    def params(self) -> Params:
        """The module's present parameters, as the pure functions take them."""
        return {name: self._read(name, getattr(self, name, None)) for name in self._names}

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        key: Tensor | None = None,
        router: Router | None = None,
        axis: Axis | Parallel | None = None,
    ) -> Any:
        """``moe`` with these keywords. With no ``key`` it draws one, or in ``eval()`` no noise."""
        config = self._own_config()
        if self._spread:
            if axis is not None:
                raise _check.fail("distribute has given this layer its axes; leave axis out")
            axis = self._spread.layout
        if key is None and not self.training:
            config, router = randomness.quiet(config, router)
        elif key is None and self._needs_key(config, router):
            key = self._new_key(x.device)
        if bias is None and self.bias is not None:
            bias = self.bias.to(x.device)
        options: Any = {"mask": mask, "bias": bias, "key": key, "router": router, "axis": axis}
        if all(parts.is_bare(getattr(self, name, None)) for name in self._names):
            y, routing = self._run(partial(moe, config=config, **options), self.params, x)
        else:
            y, routing = parts.moe_by_parts(self._call_part, x, config, **options)
        if self.training and torch.is_grad_enabled():
            y = self._with_riders(y, routing)
        return y if self.drop_in else (y, routing)

    @torch.no_grad()
    def update_bias(self) -> None:
        """Move the bias by the choices since its last move. A torch optimizer's step calls this."""
        if self.bias is None or self._tally is None or self._tally.grad is None:
            return
        counts = self._tally.grad.to(self.bias.device, torch.int64)
        counts = self._spread.total(counts) if self._spread else counts
        self.bias.copy_(moved_bias(self.bias, counts, self.bias_rate))
        self._clear_tally()

    @torch.no_grad()
    def reset_parameters(self, key: Tensor | None = None) -> None:
        """Draw the parameters as ``init_moe`` does, and zero the bias: call it after ``to_empty``.

        Each rank draws the whole layer, and keeps its shards of the first rank's.
        """
        params = self.params
        first = tree.leaves(params)[0]
        dtype = max([p.dtype for p in tree.leaves(params)], key=lambda dtype: dtype.itemsize)
        key = self._new_key(first.device) if key is None else key
        drawn = init_moe(key, self._config, dtype=dtype, device=first.device)
        if tree.map(Tensor.size, drawn) != tree.map(lambda p: p.shape, params):
            raise _check.fail("init_moe does not make these parameters; initialise them yourself")
        tree.map(lambda p, values: p.copy_(laid_out_as(p, values)), params, drawn)
        self._forget_renumbering()
        if self.bias is not None:
            self.bias.zero_()
        if self._tally is not None:
            self._clear_tally()

    def extra_repr(self) -> str:
        options = "drop_in", "balance_loss", "z_loss", "bias_rate"
        changed = [f"{name}={value}" for name in options if (value := getattr(self, name))]
        return ", ".join([repr(self.config), *changed])

    def _own_config(self) -> MoEConfig:
        """Looked up each time: wrappers, ``fully_shard`` and ``functional_call`` swap children."""
        config = self._config
        for path in self._trainables:
            config = trainables.put(config, path, getattr(self, trainables.child_name(path)))
        return config

    def _read(self, entry: str, child: Any) -> Any:
        if isinstance(child, nn.Module) and not isinstance(child, Part):
            raise TypeError(
                f"MoE: {entry} is wrapped in a {type(child).__name__}, whose effect its parameters "
                "do not show. Remove the wrapper first, as peft's merge_and_unload() does."
            )
        return tree.map(lambda x: reduce(getattr, x.split(".")[1:], child), self._names[entry])

    def _call_part(self, entry: str, f: Callable[..., Any], *inputs: Any) -> Any:
        def apply(part: Any, *inputs: Any) -> Any:
            return self._run(f, {entry: self._read(entry, part)}, *inputs)

        child = getattr(self, entry, None)  # An entry that is one tensor, or empty, has no module.
        if isinstance(child, nn.Module):
            return child(*inputs, apply=apply)
        return apply(child, *inputs)

    def _run(self, f: Callable[..., Any], params: Params, x: Tensor, *inputs: Any) -> Any:
        if not (spread := self._spread):
            return f(params, x, *inputs)

        def on_this_rank() -> Any:
            own = dict(params)
            if "router" in own and self.training:  # One rank may evaluate alone.
                spread.expect_one_router(own["router"])
            if "experts" in own:
                own["experts"] = tree.map(lambda p: spread.own(p, x), own["experts"])
            return f(own, x, *inputs)

        return spread.run(on_this_rank)

    def _needs_key(self, config: MoEConfig, router: Router | None) -> bool:
        """A drop-in's caller cannot pass one, so there any router but a plain ``TopK`` gets one."""
        router = config.router if router is None else router
        may_be_random = randomness.is_noisy(router) or (self.drop_in and not is_fused(router))
        return may_be_random or randomness.has_lottery(config)

    def _new_key(self, device: torch.device) -> Tensor:
        key = randomness.new_key(device)
        return self._spread.shared_key(key) if self._spread else key

    def _with_riders(self, y: Tensor, routing: Routing) -> Tensor:
        """``y``, through which the backward pass reaches the losses and the tally."""
        has_loss = self.balance_loss != 0 or self.z_loss != 0
        if not (has_loss or self.bias_rate):
            return y
        if frames():
            raise _check.fail("inside shard_map, use the routing for the losses and the bias")
        loss, tally, counts = None, None, None
        if has_loss:
            spread, measure = self._spread, partial(self._loss, routing)
            loss = spread.run(lambda: spread.shared_loss(measure())) if spread else measure()
        if self.bias_rate:
            if self._tally is None:
                raise _check.fail("bias_rate was 0 when the layer was made; pass it to MoE(...)")
            if not self._spread and _has_peers():
                raise _check.fail(
                    "each rank would move its bias by its own tokens, and the copies would drift. "
                    "Call distribute(model, mesh, ()), or name the axis that divides the experts."
                )
            tally, counts = self._tally.to(y.device), demand(checked("MoE", routing)).float()
        return carried(y, loss, tally, counts)

    def _loss(self, routing: Routing) -> Tensor:
        axis = self._spread.layout if self._spread else None
        terms = (self.balance_loss, losses.balance_loss), (self.z_loss, losses.z_loss)
        return reduce(torch.add, [factor * f(routing, axis=axis) for factor, f in terms if factor])

    def _clear_tally(self) -> None:
        """It is no buffer, which would be cast, saved, and overwritten by the first rank's."""
        assert self.bias is not None
        device = "cpu" if self.bias.is_meta else self.bias.device
        with torch.inference_mode(False):
            self._tally = torch.zeros(len(self.bias), dtype=torch.float32, device=device)
        self._tally.requires_grad_()

    def _forget_renumbering(self) -> None:
        if is_marked(self._names.get("router")):
            self._names["router"] = dict(self._names["router"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, child in self.named_children():
            if name in self._names and type(child) is nn.Module:  # From version 0.1.0.
                child.__class__ = Part
        if self._tally is not None:
            balancing.enrol(self)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if is_marked(self._names.get("router")):
            state[prefix + "renumbered"] = torch.tensor(True)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        """The mark of ``move_experts`` comes and goes with the gate's weights."""
        if metadata.get("version", 1) < 2:
            own = self.state_dict(prefix=prefix, keep_vars=True)
            for name in map(trainables.child_name, self._trainables):
                keys = [key for key in own if f"{key}.".startswith(f"{prefix}{name}.")]
                state |= {} if state.keys() & keys else {key: own[key] for key in keys}
        if state.pop(prefix + "renumbered", False):
            mark(self._names)
        elif any(name.startswith(prefix + "router.") for name in state):
            self._forget_renumbering()
        super()._load_from_state_dict(state, prefix, metadata, *args)
        if self._tally is not None and prefix + "bias" in state:
            self._clear_tally()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """``to`` and its kin move the bias, but must not round it: that would change choices."""
        exact = self.bias
        super()._apply(fn, recurse)
        if exact is not None and self.bias is not None and self.bias.itemsize < 4:
            self.bias = exact.to(self.bias.device)
        return self


def distribute(model: nn.Module, mesh: Any, axis: Axis | Parallel) -> set[nn.Parameter]:
    """Divide the experts of every ``MoE`` in ``model`` among the ranks, which all make the call.

    Then give that same ``model`` to ``fully_shard`` or ``DistributedDataParallel``, and last make
    the optimizer. The layers' own losses and biases count all ranks' tokens.

    Args:
        mesh: A ``DeviceMesh`` of all the ranks, with named dimensions; or a ``process_mesh``.
        axis: The dimensions that divide the experts, or a ``Parallel`` without ``hidden``. Along
            the others they are replicated. With ``()``, they stay as they are.

    Returns:
        The divided parameters, which are DTensors, for ``fully_shard``'s ``ignored_params``.
    """
    check = Checker("distribute")
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, MoE)}
    if not layers:
        raise check.fail(f"there is no MoE in this {type(model).__name__}")
    spread, whole = Spread(mesh, axis), list[Tensor]()
    for name, layer in layers.items():
        experts = tree.leaves(layer._read("experts", getattr(layer, "experts", None)))
        count = layer.config.num_experts
        if layer._spread or any(type(p) is not nn.Parameter for p in experts):
            raise check.fail(f"the experts of {name or 'the layer'} are already sharded or adapted")
        if spread.experts and (count % spread.owners or any(len(p) != count for p in experts)):
            raise check.fail(
                f"{name or 'the layer'} needs a row of each parameter for each of its {count} "
                f"experts, and a number of them that {spread.owners} ranks divide"
            )
        whole += experts if spread.experts else []
    divided = {p: spread.divided(p) for p in dict.fromkeys(whole)}
    held = [(name, p) for name, p in model.named_parameters(remove_duplicate=False) if p in divided]
    for name, p in held:
        owner, _, last = name.rpartition(".")
        model.get_submodule(owner).register_parameter(last, divided[p])
    for layer in layers.values():
        layer._spread = spread
    internals.hide_from_ddp(model, [name for name, _ in held])
    return set(divided.values())


def _require_config(config: Any) -> None:
    if not isinstance(config, MoEConfig):
        raise TypeError(f"MoE: config is a {type(config).__name__}; call MoE(params, config)")


def _child(parent: Any, name: str) -> Any:
    if name not in dict(parent.named_children()):
        parent.add_module(name, Part() if isinstance(parent, MoE) else nn.Module())
    return getattr(parent, name)


@internals.run_while_tracing
def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
