"""Recording and replaying routings, beside what transformers' routers report."""

from functools import partial

import pytest
import torch
from torch.func import functional_call, grad, vmap
from torch.utils.checkpoint import checkpoint

import puremoe as pm
from puremoe.interop.transformers import load_block, record_routing
from tests.interop import zoo
from tests.interop.blocks import block_of
from tests.interop.models import DIM, VOCABULARY, tiny_model, transformers

pm.interop.transformers.register()

TOKENS = torch.randint(1, VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(0))
PADDING = torch.tensor([[1] * 7, [0] * 3 + [1] * 4])


def any_choices(count=4, k=2, tokens=(2, 7)):
    return [torch.rand(*tokens, count).argsort()[..., :k] for _ in range(2)]


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters()}
    model.zero_grad()
    return found


@pytest.mark.parametrize("backend", ["eager", "puremoe"])
def test_a_routing_is_what_the_model_reports_less_its_padding(backend):
    model, real = tiny_model("mixtral"), PADDING.bool()
    model.set_experts_implementation(backend)
    expected = model(TOKENS, PADDING, output_router_logits=True)
    with record_routing(model) as routings:
        assert model(TOKENS, PADDING).logits.equal(expected.logits)
    model(TOKENS)
    balance = transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func
    for routing, logits in zip(routings, expected.router_logits, strict=True):
        best = logits.view(2, 7, 4)[real].topk(2)
        assert routing.mask.equal(real) and routing.experts[real].equal(best.indices)
        torch.testing.assert_close(routing.weights[real], best.values.softmax(-1))
        assert pm.routing_stats(routing).load.equal(best.indices.flatten().bincount(minlength=4))
        losses = 2 * pm.balance_loss(routing), balance((logits,), 4, 2, PADDING)  # Theirs is k.
        router = model.model.layers[0].mlp.gate.weight
        ours, theirs = (torch.autograd.grad(x, router, retain_graph=True) for x in losses)
        torch.testing.assert_close((losses[0], ours), (losses[1], theirs))


def test_a_recording_replays_in_our_layer():
    model, x = tiny_model("deepseek_v3"), torch.randn(2, 7, DIM)
    with record_routing(model) as routings:
        y = block_of(model)(x)
    params, config = load_block(model, 1)
    torch.testing.assert_close(pm.moe(params, x, config, router=pm.Replay(*routings))[0], y)
    assert (routings[0].weights.diff() <= 0).all()


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "llama4", "laguna", "deepseek_v4"])
def test_a_replay_is_the_model_with_its_choices_forced(family, monkeypatch):
    model, x = zoo.build(family), torch.randn(2, 7, DIM)
    name = next(n for n, _ in model.named_modules() if ".1." in n and n.endswith(".experts"))
    block, (choices, _) = model.get_submodule(name.removesuffix(".experts")), any_choices(8, 3)

    def run():
        y = block(x)
        (y := y[0] if isinstance(y, tuple) else y).square().sum().backward()
        return y, gradients(block)

    with record_routing(model, replay=[choices]) as routings:
        actual = run()
    assert routings[0].experts.sort()[0].equal(choices.sort()[0])

    def forced(scores, *_, **__):
        """Of the experts, as replayed; and of DeepSeek's groups, all."""
        is_groups = scores.shape[-1] != 8
        ids = torch.arange(4).expand(14, 4) if is_groups else choices.flatten(0, 1)
        return torch.return_types.topk((scores.gather(-1, ids), ids))

    monkeypatch.setattr(torch, "topk", forced)
    torch.testing.assert_close(actual, run(), rtol=1e-4, atol=1e-3)


def test_what_generate_chose_is_replayed_in_one_pass():
    model = tiny_model("mixtral")
    options = {"max_new_tokens": 3, "use_cache": True, "pad_token_id": 0}
    with torch.inference_mode(), record_routing(model) as steps:
        text = model.generate(TOKENS, attention_mask=PADDING, **options)
    assert [step.mask.sum().item() for step in steps] == [11, 11, 2, 2, 2, 2]
    choices = [torch.cat([step.experts for step in steps[i::2]], 1) for i in range(2)]
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.neg_()  # It would now choose the other two.
    with record_routing(model, replay=choices) as again:
        model(text[:, :-1].clone()).logits.sum().backward()
    assert all(r.experts.sort()[0].equal(c.sort()[0]) for r, c in zip(again, choices, strict=True))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_gradient_checkpointing_repeats_each_pass(is_inside, reentrant):
    model, choices = tiny_model("mixtral").train(), any_choices() + any_choices()

    def run():
        with record_routing(model, replay=choices) as routings:
            loss = model(TOKENS, PADDING).logits.sum() + model(TOKENS.flip(0)).logits.square().sum()
            loss = loss if reentrant else loss + sum(map(pm.balance_loss, routings))
            if is_inside:
                loss.backward()
        if not is_inside:
            loss.backward()
        return [routing.experts for routing in routings], gradients(model)

    expected = run()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-4)
    assert not any(m._forward_hooks for m in model.model.layers.modules())


def test_a_loss_that_a_reentrant_checkpoint_cuts_off_raises():
    model = tiny_model("mixtral").train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with record_routing(model) as routings:
        loss = model(TOKENS).logits.sum()
    with pytest.raises(ValueError, match="reentrant checkpoint"):
        (loss + pm.balance_loss(routings[0])).backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_another_checkpoint_is_recorded_once_and_refuses_a_replay(reentrant):
    model, x = tiny_model("mixtral"), torch.randn(2, 7, DIM, requires_grad=True)
    layer = partial(checkpoint, block_of(model), use_reentrant=reentrant)
    with record_routing(model) as routings:
        layer(x).sum().backward()
    assert len(routings) == 1
    refusal = pytest.raises(ValueError, match="gradient_checkpointing_enable")
    with refusal, record_routing(model, replay=routings):
        layer(x).sum().backward()
    with pytest.raises((ValueError, torch.utils.checkpoint.CheckpointError)):
        with record_routing(model, replay=routings):
            y = layer(x)
        y.sum().backward()


def test_under_vmap_of_grad():
    model, choices = tiny_model("mixtral"), any_choices(tokens=(2, 1, 7))
    model.set_experts_implementation("puremoe")
    params = {name: p.detach() for name, p in model.named_parameters() if "gate.weight" in name}

    def loss(params, tokens, choices):
        with record_routing(model, replay=choices) as routings:
            logits = functional_call(model, params, (tokens[None],)).logits
        return logits.square().mean() + sum(map(pm.balance_loss, routings))

    mapped = vmap(grad(loss), (None, 0, 0))(params, TOKENS, choices)
    alone = grad(loss)(params, TOKENS[1], [layer[1] for layer in choices])
    torch.testing.assert_close({name: g[1] for name, g in mapped.items()}, alone)


def test_a_block_that_is_already_compiled_is_heard():
    model, x = tiny_model("mixtral"), torch.randn(2, 7, DIM)
    model.set_experts_implementation("batched_mm")
    block = torch.compile(block_of(model), backend="eager")
    block(x)
    with record_routing(model) as routings:
        block(x)
    assert len(routings) == 1


def test_through_peft_with_an_adapter_on_the_router():
    peft, model = pytest.importorskip("peft"), tiny_model("mixtral")
    lora = peft.LoraConfig(
        "CAUSAL_LM", target_modules=[], target_parameters=["gate.weight"], init_lora_weights=False
    )
    wrapped = peft.get_peft_model(model, lora)
    with record_routing(wrapped) as adapted:
        wrapped(TOKENS, PADDING)
    with record_routing(merged := wrapped.merge_and_unload()) as expected:
        merged(TOKENS, PADDING)
    torch.testing.assert_close(adapted, expected, rtol=1e-4, atol=1e-4)
    assert len(adapted) == 2


def test_a_replay_that_does_not_fit_is_explained():
    model, (choices, _) = tiny_model("mixtral"), any_choices()
    replays = {
        "has 1 entries, and none is left for layer 1": [choices],
        "has 3 entries, but .* called 2 times": [choices] * 3,
        r"replay\[1\] has shape \[7, 2, 2\], but must be \[2, 7, 2\]": [
            choices,
            choices.transpose(0, 1),
        ],
        "names an expert that the layer does not have": [choices + 1] * 2,
        "must be a list": choices,
    }
    for message, replay in replays.items():
        with pytest.raises(ValueError, match=message), record_routing(model, replay=replay):
            model(TOKENS)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())

    block_of(model).gate.register_forward_hook(lambda _, __, out: (out[0], 2 * out[1], out[2]))
    refusal = pytest.raises(ValueError, match="does not weigh its choices as its family does")
    with refusal, record_routing(model, replay=[choices] * 2):
        model(TOKENS)


def test_phi_is_not_replayed_nor_switch_recorded():
    phi, switch, x = zoo.build("phimoe"), tiny_model("switch_transformers"), torch.randn(2, 7, DIM)
    with (
        pytest.raises(ValueError, match="Phi's weights"),
        record_routing(phi, replay=any_choices()),
    ):
        block_of(phi)(x)
    with pytest.raises(ValueError, match="cannot be recorded"), record_routing(switch):
        block_of(switch)(x)
