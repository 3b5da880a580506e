"""Each family's block as a ``MoEConfig``, from transformers' config of the model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers.activations import get_activation

from puremoe.interop.transformers import layouts
from puremoe.interop.transformers.activations import fused_name
from puremoe.pure.checks import Checker
from puremoe.pure.layer.config import Gated, MoEConfig
from puremoe.pure.routers.capacity import Capacity
from puremoe.pure.routers.gates import LinearGate
from puremoe.pure.routers.top_k import TopK


@dataclass(frozen=True)
class ClampedSwiGLU:
    """GPT-OSS's activation."""

    alpha: float
    limit: float

    def __post_init__(self) -> None:
        for name in "alpha", "limit":
            Checker("ClampedSwiGLU").amount(f"swiglu_{name}", getattr(self, name))

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        opening = gate.clamp(max=self.limit)
        return opening * (self.alpha * opening).sigmoid() * (1 + up.clamp(-self.limit, self.limit))


def _activation(given: Any) -> Callable[[Tensor], Tensor]:
    """A config has its name, and a live block the thing itself."""
    return given if callable(given) else get_activation(given)


def _gate_with(act: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return act(gate) * up


def _gated(c: Any, hidden: int, router: TopK, **options: Any) -> MoEConfig:
    act = _activation(c.hidden_act)
    activation = fused_name(act, gated=True) or Gated(partial(_gate_with, act))
    return MoEConfig(c.hidden_size, hidden, c.num_local_experts, router, activation, **options)


def _mixtral(c: Any) -> MoEConfig:
    """Granite's softmax over the chosen logits comes to the same."""
    return _gated(c, c.intermediate_size, TopK(c.num_experts_per_tok, normalize=True))


def _qwen3(c: Any) -> MoEConfig:
    router = TopK(c.num_experts_per_tok, normalize=c.norm_topk_prob)
    return _gated(c, c.moe_intermediate_size, router)


def _olmoe(c: Any) -> MoEConfig:
    return _gated(c, c.intermediate_size, TopK(c.num_experts_per_tok, normalize=c.norm_topk_prob))


def _deepseek_v3(c: Any) -> MoEConfig:
    router = TopK(
        c.num_experts_per_tok,
        score="sigmoid",
        normalize=bool(c.norm_topk_prob),
        scale=c.routed_scaling_factor,
        groups=c.n_group,
        keep_groups=c.topk_group,
    )
    hidden = c.moe_intermediate_size
    return _gated(c, hidden, router, shared_hidden=hidden * c.n_shared_experts)


def _gpt_oss(c: Any) -> MoEConfig:
    # Older versions of transformers keep these two numbers in the model's code.
    gate = ClampedSwiGLU(getattr(c, "swiglu_alpha", 1.702), getattr(c, "swiglu_limit", 7.0))
    sizes = c.hidden_size, c.intermediate_size, c.num_local_experts
    router = TopK(c.num_experts_per_tok, normalize=True)
    return MoEConfig(*sizes, router, Gated(gate), gate=LinearGate(bias=True), expert_bias=True)


def _switch(c: Any) -> MoEConfig:
    act = _activation(c.dense_act_fn)
    return MoEConfig(
        *(c.d_model, c.d_ff, c.num_experts),
        router=TopK(1),
        activation=fused_name(act, gated=False) or act,
        capacity=Capacity(slots=c.expert_capacity, per_sequence=True),
        gate=LinearGate(bias=c.router_bias),
    )


class Family(NamedTuple):
    config: Callable[[Any], MoEConfig]
    layouts: tuple[layouts.Layout, ...]  # In files, and then in memory if that differs.
    is_steered: bool = False


FAMILIES = {
    "mixtral": Family(_mixtral, (layouts.mixtral, layouts.stacked)),
    "qwen3_moe": Family(_qwen3, (layouts.one_by_one, layouts.stacked)),
    "olmoe": Family(_olmoe, (layouts.one_by_one, layouts.stacked)),
    "deepseek_v3": Family(_deepseek_v3, (layouts.one_by_one, layouts.stacked), is_steered=True),
    "granitemoe": Family(_mixtral, (layouts.granite, layouts.granite_in_memory)),
    "gpt_oss": Family(_gpt_oss, (layouts.gpt_oss,)),
    "switch_transformers": Family(_switch, (layouts.switch,)),
}
