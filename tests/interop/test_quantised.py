"""Quantised models' files, beside transformers' and compressed-tensors' own decoders."""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_map

import puremoe as pm
from puremoe.interop.transformers import load_block, save_block
from tests.interop.blocks import assert_same, edit_json, edit_tensors
from tests.interop.models import tiny_model

compressors = pytest.importorskip("compressed_tensors.compressors")
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme  # noqa: E402
from transformers.integrations import finegrained_fp8, mxfp4  # noqa: E402


def by_fp8(codes, scales):
    return finegrained_fp8.Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def fp8(block, scale=lambda shape: torch.rand(shape) / 64):
    """Each scheme gives its config, and for a weight's shape random tensors and their values."""

    def draw(height, width):
        codes = (8 * torch.randn(height, width)).to(torch.float8_e4m3fn)
        rows, columns = block or (height, width)
        scales = scale((-(-height // rows), -(-width // columns)))
        # Their decoder takes only whole blocks.
        padded = torch.zeros(len(scales) * rows, scales.shape[1] * columns)
        padded[:height, :width] = codes.float()
        values = by_fp8(padded.to(codes.dtype), scales)[:height, :width]
        return {"": codes, "_scale_inv": scales if block else scales.view(())}, values

    return {"quant_method": "fp8", "weight_block_size": block}, draw


def compressed(format, kind):
    weights = {
        "num_bits": 4,
        "type": kind,
        "symmetric": True,
        "strategy": "group",
        "group_size": 32,
    }

    def draw(height, width):
        codes = torch.randint(256, (height, width // 2), dtype=torch.uint8)
        if kind == "int":
            own = {
                "_packed": codes.view(torch.int32),
                "_scale": torch.rand(height, width // 32) / 8,
            }
            own["_shape"] = torch.tensor([height, width])
        else:
            scales = torch.randint(120, 126, (height, width // 32), dtype=torch.uint8)
            own = {"_packed": codes, "_scale": scales}
        scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
        decoder = compressors.BaseCompressor.get_value_from_registry(format)
        return own, decoder.decompress({f"weight{x}": y for x, y in own.items()}, scheme)["weight"]

    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}, draw


def gpt_oss(count, width, height):
    codes = torch.randint(256, (count, height, width // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 126, codes.shape[:-1], dtype=torch.uint8)
    return {"_blocks": codes, "_scales": scales}, mxfp4.convert_moe_packed_tensors(codes, scales)


SCHEMES = {
    "fp8": ("deepseek_v3", *fp8([16, 32])),
    "fp8 in cropped blocks": ("mixtral", *fp8([40, 24])),
    "fp8 with one scale": ("mixtral", *fp8(None)),
    "fp8 with exponents": (
        "mixtral",
        *fp8([16, 16], lambda x: torch.rand(x).to(torch.float8_e8m0fnu)),
    ),
    "int4": ("deepseek_v3", *compressed("pack-quantized", "int")),
    "mxfp4": ("mixtral", *compressed("mxfp4-pack-quantized", "float")),
    "gpt-oss": ("gpt_oss", {"quant_method": "mxfp4"}, gpt_oss),
}
each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def folders(root, scheme):
    """A quantised model, and a plain one with its values."""
    (family, config, draw), values = SCHEMES[scheme], {}
    sizes = {"moe_intermediate_size": 32} if family == "deepseek_v3" else {"intermediate_size": 64}
    model = tiny_model(family, hidden_size=32, **sizes)
    packed, plain = root / "packed", root / "plain"

    def quantise(tensors):
        for name in [x for x in tensors if "experts" in x and "bias" not in x]:
            own, values[name] = draw(*tensors.pop(name).shape)
            tensors |= {name + ending: x for ending, x in own.items()}

    for folder in packed, plain:
        model.save_pretrained(folder)
    edit_tensors(packed, quantise)
    edit_tensors(plain, lambda x: x.update({k: y.float().contiguous() for k, y in values.items()}))
    edit_json(packed / "config.json", quantization_config=config)
    return packed, plain


def raw(folder):
    tensors = load_file(folder / "model.safetensors")
    return {
        name: (x.shape, str(x.dtype), x.flatten().view(torch.uint8).tolist())
        for name, x in tensors.items()
    }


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
