"""Tiny quantised models, whose values come from their libraries' own decoders."""

import re

import pytest
import torch
from safetensors.torch import load_file

from tests.interop.blocks import edit_json, edit_tensors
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

    config = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return config | {"format": format, "config_groups": groups}, draw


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


def folders(root, scheme, which="experts"):
    """A quantised model, and a plain one with its values. ``which`` finds the names to pack."""
    (family, config, draw), values = SCHEMES[scheme], {}
    sizes = {"moe_intermediate_size": 32} if family == "deepseek_v3" else {"intermediate_size": 64}
    model = tiny_model(family, hidden_size=32, **sizes)
    packed, plain = root / "packed", root / "plain"

    def quantise(tensors):
        for name in [x for x in tensors if re.search(which, x) and "bias" not in x]:
            own, values[name] = draw(*tensors.pop(name).shape)
            tensors |= {name + ending: x for ending, x in own.items()}

    for folder in packed, plain:
        model.save_pretrained(folder)
    edit_tensors(packed, quantise)
    edit_tensors(plain, lambda x: x.update({k: y.float().contiguous() for k, y in values.items()}))
    if "config_groups" in config:
        others = load_file(plain / "model.safetensors").keys() - values.keys()
        config = config | {"ignore": [name.removesuffix(".weight") for name in others]}
    edit_json(packed / "config.json", quantization_config=config)
    return packed, plain


def raw(folder):
    tensors = load_file(folder / "model.safetensors")
    return {
        name: (x.shape, str(x.dtype), x.flatten().view(torch.uint8).tolist())
        for name, x in tensors.items()
    }
