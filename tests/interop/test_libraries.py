"""The module in transformers' Trainer, under peft and under accelerate, beside plain torch."""

import copy

import pytest
import torch
from torch import nn

import puremoe as pm
from puremoe.interop.nn import MoE, mark_loss
from tests.helpers import randn
from tests.interop.nets import LOSSES, RATE, PlainMoE, assert_close, layer_like

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")


def llama(convert=lambda layer: layer, **options):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, use_cache=False
    )
    model = transformers.LlamaForCausalLM(config).double()
    for block in model.model.layers:
        block.mlp = convert(PlainMoE(**options))
    return model


def examples(count):
    """Each has another number of labels."""
    ids = torch.randint(16, (count, 12))
    labels = ids.masked_fill(torch.arange(12) >= 3 + torch.arange(count)[:, None] % 9, -100)
    return [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]


def trainer(model, data, folder, optimizer):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=3,
        max_steps=4,
        save_steps=2,
        lr_scheduler_type="constant",
        max_grad_norm=0.1,
        train_sampling_strategy="sequential",
        use_cpu=True,
        disable_tqdm=True,
    )
    optimizers = optimizer(model.parameters(), 0.01), None
    return transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)


@pytest.mark.parametrize("reentrant", [False, True])
def test_trainer_with_a_resume(reentrant, tmp_path):
    def run(optimizer, **resume):
        model = mark_loss(llama(lambda plain: layer_like(plain, **LOSSES, bias_rate=RATE)))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        trainer(model, data, tmp_path, optimizer).train(**resume)
        return model.state_dict()

    plain, data = llama(has_bias=True), examples(12)
    layers = [block.mlp for block in plain.model.layers]
    optimizer = torch.optim.AdamW(plain.parameters(), 0.01)
    for start in range(0, 12, 3):
        optimizer.zero_grad()
        batches = [{k: x[None] for k, x in batch.items()} for batch in data[start : start + 3]]
        counts = [int((batch["labels"][:, 1:] >= 0).sum()) for batch in batches]
        for batch, count in zip(batches, counts, strict=True):
            loss = plain(**batch).loss + sum(layer.losses for layer in layers)
            (loss * count / sum(counts)).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
        for layer in layers:
            layer.update_bias()

    # transformers takes its loss and its norms in float32.
    assert_close(run(torch.optim.AdamW), plain.state_dict(), 1e-5)
    resumed = run(pm.interop.optim.AdamW, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_close(resumed, plain.state_dict(), 1e-5)


def test_trainer_resumes_a_noisy_router_exactly(tmp_path):
    def run(**resume):
        config = pm.MoEConfig(8, 12, 4, pm.TopK(2, noise=1.0))
        model = llama(lambda _: MoE(None, config, drop_in=True).double())
        trainer(model, data, tmp_path, pm.interop.optim.AdamW).train(**resume)
        return model.state_dict()

    data = examples(12)
    assert_close(run(), run(resume_from_checkpoint=str(tmp_path / "checkpoint-2")), 0)


def test_another_router_on_a_deepseek_block_keeps_its_bias():
    config = transformers.DeepseekV3Config(
        vocab_size=16,
        hidden_size=8,
        moe_intermediate_size=4,
        num_hidden_layers=1,
        first_k_dense_replace=0,
        num_attention_heads=1,
        num_key_value_heads=1,
        n_routed_experts=8,
        num_experts_per_tok=2,
        n_group=4,
        topk_group=2,
        initializer_range=0.5,
    )
    model, x = transformers.DeepseekV3Model(config), torch.randn(1, 20, 8)
    model.layers[0].mlp.gate.e_score_correction_bias.normal_()
    layer = MoE(*pm.interop.transformers.load_block(model, 0), drop_in=True)
    router = pm.TopK(2, score="sigmoid", scale=2.5, groups=4, keep_groups=2)
    torch.testing.assert_close(layer(x, router=router), model.layers[0].mlp(x))


@pytest.mark.parametrize(
    "targets", [["router.weight"], ["experts.up"], ["router.weight", "experts.up", "experts.down"]]
)
def test_peft_adapts_the_router_and_the_experts(targets):
    plain, x = PlainMoE(), randn(10, 8)
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    model = peft.get_peft_model(nn.Sequential(layer_like(plain, **LOSSES)), config)
    adapters = [p for p in model.parameters() if p.requires_grad]
    assert len(adapters) == 2 * len(targets)

    merged = {name: p.detach() for name, p in plain.named_parameters()}
    for path, module in model.base_model.model[0].named_modules():
        if isinstance(module, peft.tuners.lora.ParamWrapper):
            name = f"{path.split('.')[0]}.{module.parameter_name}"
            merged[name] = merged[name] + module.get_delta_weight("default")
    expected = torch.func.functional_call(plain, merged, x)
    assert_close(y := model(x), expected)
    assert_close(
        torch.autograd.grad(mark_loss(y.sin().sum()), adapters),
        torch.autograd.grad(expected.sin().sum() + plain.losses, adapters),
    )
    with model.disable_adapter():
        assert_close(model(x), plain(x))
    with pytest.raises(TypeError, match="merge_and_unload"):
        _ = model.base_model.model[0].params
    assert_close(model.merge_and_unload()(x), expected)


@pytest.mark.parametrize("where", ["cpu", "disk"])
def test_accelerate_offloads_the_weights(where, tmp_path):
    plain, ids = llama(has_bias=True), torch.randint(16, (2, 6))
    for block in plain.model.layers:
        block.mlp.bias.normal_(std=0.1)
    model = llama(lambda plain: layer_like(plain, bias_rate=RATE))
    model.load_state_dict(copy.deepcopy(plain.state_dict()))
    if where == "cpu":
        accelerate.cpu_offload(model, torch.device("cpu"))
    else:
        accelerate.disk_offload(model, tmp_path, torch.device("cpu"), offload_buffers=True)
    with torch.no_grad():
        assert_close(model.eval()(ids).logits, plain(ids).logits)
    assert all(p.is_meta for p in model.parameters())
