"""Starting a layer from a trained dense MLP."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from puremoe.pure import keys
from puremoe.pure.checks import Checker
from puremoe.pure.layer.config import MoEConfig, Params, expert_shapes, init_moe

_check = Checker("upcycle")


def upcycle(key: Tensor, dense: Mapping[str, Tensor], config: MoEConfig) -> Params:
    """Make every expert a copy of a dense MLP, behind a new router.

    The layer then computes what the MLP did, if each token's weights sum to 1 and nothing is
    dropped. That is so for ``TopK(k)`` with ``k > 1``, and for ``TopK(1, normalize=True)``.

    Args:
        key: Draws the router, as in ``init_moe``.
        dense: One expert's parameters: ``up [H, D]`` (if gated ``[2H, D]``, the gate half first)
            and ``down [D, H]``; with ``config.expert_bias``, ``up_bias`` and ``down_bias`` too.
        config: The layer, with the MLP's widths and activation. Shared experts add zero at first.

    Returns:
        Parameters for ``moe``, with the dtype and device of ``dense`` and memory of their own.
        Gradients flow back to ``dense``, so detach a module's weights before using ``.backward()``.

    >>> config = MoEConfig(dim=2, hidden=3, num_experts=4, router=TopK(2), activation="relu")
    >>> params = upcycle(key(0), {"up": torch.ones(3, 2), "down": torch.ones(2, 3)}, config)
    >>> moe(params, torch.ones(2), config)[0]
    tensor([6., 6.])
    """
    keys.check_key("upcycle", key)
    shapes = expert_shapes(config)
    _check_dense(dense, {name: shape[1:] for name, shape in shapes.items()})
    up = dense["up"]
    # The drawn experts are thrown away, and nothing else depends on their width.
    params = init_moe(key, replace(config, hidden=1), dtype=up.dtype, device=up.device)
    params["experts"] = {
        name: dense[name].expand(shape).clone(memory_format=torch.contiguous_format)
        for name, shape in shapes.items()
    }
    if config.shared_hidden:
        params["shared"]["down"] = torch.zeros_like(params["shared"]["down"])
    return params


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
