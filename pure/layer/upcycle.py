"""Starting a layer from a trained dense MLP."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from puremoe.kernels.precision import cast, wide
from puremoe.pure import keys
from puremoe.pure.checks import Checker
from puremoe.pure.layer.config import MoEConfig, Params, expert_shapes, init_moe
from puremoe.pure.routers.gates import LinearGate

_check = Checker("upcycle")


def upcycle(
    key: Tensor,
    dense: Mapping[str, Tensor],
    config: MoEConfig,
    *,
    split: int = 1,
    redraw: float = 0.0,
) -> Params:
    """Make every expert a copy of a dense MLP, behind a new router.

    The layer then computes what the MLP did, if each token's weights sum to 1 and nothing is
    dropped. That is so for ``TopK(k)`` with ``k > 1``, and for ``TopK(1, normalize=True)``.

    Args:
        key: Draws the router, as in ``init_moe``.
        dense: One expert's parameters: ``up [H, D]`` (if gated ``[2H, D]``, the gate half first)
            and ``down [D, H]``; with ``config.expert_bias``, ``up_bias`` and ``down_bias`` too.
        config: The layer, with the MLP's widths and activation. Shared experts add zero at first.
        split: The MLP is so many times as wide as ``config.hidden``, and each run of so many
            experts holds its slices. They start with one row of the router, so a token chooses
            them together, and the output is unchanged if ``split`` divides ``k``.
        redraw: The share of each expert's hidden units whose weights are drawn anew, with the
            mean and spread that they had. This is drop-upcycling (Nakamura et al., 2025).

    Returns:
        Parameters for ``moe``, with the dtype and device of ``dense`` and memory of their own.
        Gradients flow back to ``dense``, so detach a module's weights before using ``.backward()``.

    >>> config = MoEConfig(dim=2, hidden=3, num_experts=4, router=TopK(2), activation="relu")
    >>> params = upcycle(key(0), {"up": torch.ones(3, 2), "down": torch.ones(2, 3)}, config)
    >>> moe(params, torch.ones(2), config)[0]
    tensor([6., 6.])
    """
    keys.check_key("upcycle", key)
    check_options(_check, config.num_experts, split, redraw)
    shapes = expert_shapes(config, hidden=split * config.hidden)
    _check_dense(dense, {name: shape[1:] for name, shape in shapes.items()})
    up = dense["up"]
    # The drawn experts are thrown away, and nothing else depends on their width.
    params = init_moe(key, replace(config, hidden=1), dtype=up.dtype, device=up.device)
    if split > 1:
        if type(config.gate) is not LinearGate or config.gate_outputs != config.num_experts:
            raise _check.fail("split needs a LinearGate with one output for each expert")
        params["router"] = {
            name: rows[::split].repeat_interleave(split, 0)
            for name, rows in params["router"].items()
        }
    params["experts"] = {
        name: torch.cat([slices] * (config.num_experts // split)).contiguous()
        for name, slices in _slices(dense, config, split).items()
    }
    if units := round(redraw * config.hidden):
        params["experts"] |= _redrawn(keys.fold_in(key, 0), params["experts"], config, units)
    if config.shared_hidden:
        params["shared"]["down"] = torch.zeros_like(params["shared"]["down"])
    return params


def check_options(check: Checker, num_experts: int, split: int, redraw: float) -> None:
    check.count("split", split)
    check.amount("redraw", redraw)
    if redraw > 1:
        raise check.fail(f"redraw is {redraw}, but must be a share from 0 to 1")
    if num_experts % split:
        raise check.fail(f"split is {split}, which does not divide {num_experts} experts")


def _slices(dense: Mapping[str, Tensor], config: MoEConfig, split: int) -> dict[str, Tensor]:
    """``split`` experts whose mean is the MLP."""
    slices = {"down": split * dense["down"].unflatten(1, (split, -1)).transpose(0, 1)}
    for name in dense.keys() & {"up", "up_bias"}:
        by_part = dense[name].unflatten(0, (config.parts, split, -1))
        slices[name] = by_part.transpose(0, 1).flatten(1, 2)
    if config.expert_bias:
        slices["down_bias"] = dense["down_bias"].expand(split, -1)
    return {name: slices[name] for name in expert_shapes(config)}


def _redrawn(key: Tensor, experts: Params, config: MoEConfig, units: int) -> Params:
    """``up`` and ``down``, with new weights into and out of some units of each expert."""
    parts = [*experts["up"].chunk(config.parts, 1), experts["down"].mT]  # Each is [E, H, D].
    lottery, *draws = keys.split(key.to(parts[0].device), len(parts) + 1)
    chosen = keys.uniform(lottery, parts[0].shape[:2], dtype=torch.float32).argsort()[:, :units]
    rows = chosen[..., None].expand(-1, -1, config.dim)

    def redrawn(key: Tensor, part: Tensor) -> Tensor:
        old = cast(part.gather(1, rows), wide(part.dtype))
        spread, mean = torch.std_mean(old, (1, 2), correction=0, keepdim=True)
        new = mean + spread * keys.normal(key, old.shape, dtype=old.dtype)
        return part.scatter(1, rows, cast(new, part.dtype))

    *up, down = map(redrawn, draws, parts)
    return {"up": torch.cat(up, 1), "down": down.mT.contiguous()}


def _check_dense(dense: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    if not isinstance(dense, Mapping):
        raise TypeError(
            f"upcycle: dense is a {type(dense).__name__}; pass its weights as a dict of {[*shapes]}"
        )
    if dense.keys() != shapes.keys():
        raise _check.fail(
            f"dense has {[*dense]}, but the config calls for {[*shapes]}; "
            "biases go with expert_bias=True"
        )
    for name, shape in shapes.items():
        path, value = f'dense["{name}"]', dense[name]
        _check.tensor(path, value)
        if value.shape != shape and value.shape == shape[::-1]:
            raise _check.fail(f"{path} is [in, out], as Conv1D keeps it; pass its transpose")
        _check.floating(path, value, shape)
        _check.same_kind(path, value, 'dense["up"]', dense["up"])
