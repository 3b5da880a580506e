"""Quantised models' files, beside transformers' and compressed-tensors' own decoders."""

import pytest
import torch
from torch.utils._pytree import tree_map

import puremoe as pm
from puremoe.interop.transformers import load_block, save_block
from tests.interop.blocks import assert_same, edit_json
from tests.interop.models import tiny_model
from tests.interop.quantised import SCHEMES, by_fp8, finegrained_fp8, folders, raw

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


@each_scheme
def test_files_are_read_exactly_and_written_back(scheme, tmp_path):
    folder, plain = folders(tmp_path, scheme)
    (expected, config), before = load_block(plain, 1), raw(folder)
    assert_same(load_block(folder, 1, dtype=torch.float32)[0], expected)
    params, _ = load_block(folder, 1, dtype=torch.float32, packed=True)
    for name in "up", "down":
        assert_same(
            pm.dequantize(params["experts"][name], torch.float32), expected["experts"][name]
        )
    x = torch.randn(5, 32)
    torch.testing.assert_close(
        pm.moe(params, x, config)[0], pm.moe(expected, x, config)[0], rtol=1e-4, atol=1e-3
    )

    flipped = {**params, "experts": tree_map(lambda x: x.flip(0), params["experts"])}
    save_block(folder, 1, flipped)
    assert raw(folder) != before
    assert_same(load_block(folder, 1, dtype=torch.float32, packed=True)[0], flipped)
    rounded = {name: expected["experts"][name].bfloat16() for name in ("up", "down")}
    for experts in params["experts"], expected["experts"], expected["experts"] | rounded:
        save_block(folder, 1, {**expected, "experts": experts})
        assert raw(folder) == before


@each_scheme
def test_a_plain_weight_is_rounded_to_the_scheme(scheme, tmp_path):
    folder, _ = folders(tmp_path, scheme)
    params = tree_map(torch.randn_like, load_block(folder, 1, dtype=torch.float32)[0])
    save_block(folder, 1, params)
    actual = load_block(folder, 1, dtype=torch.float32)[0]["experts"]
    for name in "up", "down":
        error = (actual[name] - params["experts"][name]).norm() / actual[name].norm()
        assert 0 < error < (0.04 if "fp8" in scheme else 0.13)


def test_what_a_file_cannot_hold_changes_nothing(tmp_path):
    folder, plain = folders(tmp_path, "fp8")
    params, before = load_block(plain, 1)[0], raw(folder)
    up = params["experts"]["up"]
    for target, weight, message in [
        (folder, pm.quantize(up, "int4"), "cannot hold this packed weight"),
        (folder, pm.quantize(up, "fp8")._replace(scales=torch.rand(12, 64, 1)), "cannot hold"),
        (folder, pm.lora(pm.key(0), up, 1), "merge_lora"),
        (folder, up / 0 + torch.inf * (up == 0), "NaN|overflow"),
        (plain, pm.quantize(up, "fp8"), "is not packed"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_block(target, 1, {**params, "experts": params["experts"] | {"up": weight}})
    assert raw(folder) == before
    with pytest.raises(ValueError, match="is not packed"):
        load_block(plain, 1, packed=True)


INT4 = SCHEMES["int4"][1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "awq"}, "quantised with awq"),
        ({**INT4, "format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        ({**INT4, "transform_config": {"config_groups": {}}}, "transforms"),
        ({**INT4, "config_groups": {"a": {"weights": {"symmetric": False}}}}, "symmetric=False"),
        ({**INT4, "config_groups": {"a": {"weights": {"group_size": 16}}}}, "the scales of"),
        ({**INT4, "config_groups": {"a": {"weights": {"group_size": 10**12}}}}, "blocks of size"),
        ({**INT4, "config_groups": 3}, "quantised with {"),
        (SCHEMES["mxfp4"][1], "which is not mxfp4"),
        (None, "would be ignored"),
    ],
)
def test_a_scheme_that_is_unknown_or_does_not_fit(config, message, tmp_path):
    folder, _ = folders(tmp_path, "int4")
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(ValueError, match=message):
        load_block(folder, 1)


def test_the_backend_runs_fp8_experts_as_they_lie():
    pm.interop.transformers.register()
    model = tiny_model("mixtral", hidden_size=32, intermediate_size=64)
    plain = model.model.layers[1].mlp.experts
    kind = finegrained_fp8.use_experts_implementation(
        type("Experts", (finegrained_fp8.FP8Experts,), {}),
        experts_interface=finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS,
    )
    packed = kind(model.config, block_size=(32, 16))
    for name in "gate_up_proj", "down_proj":
        codes, scales = getattr(packed, name), getattr(packed, f"{name}_scale_inv")
        codes.data, scales.data = torch.randn(codes.shape).to(codes.dtype), torch.rand(scales.shape)
        getattr(plain, name).data = by_fp8(codes.data, scales.data)
    x, chosen = torch.randn(5, 32, requires_grad=True), torch.rand(5, 4).topk(2)

    def run(experts):
        y = experts(x, chosen.indices, chosen.values)
        return y, torch.autograd.grad(y.square().sum(), x)

    expected = run(plain)
    model.set_experts_implementation("puremoe")
    torch.testing.assert_close(run(packed), expected, rtol=1e-3, atol=1e-3)
