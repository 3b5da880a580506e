"""Saved models, and the blocks in them."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.interop.models import tiny_model

SMALL_SHARDS = {"max_shard_size": "4KB"}
INDEX = "model.safetensors.index.json"


def block_of(model, decoder=False):
    if model.config.is_encoder_decoder:
        return (model.decoder if decoder else model.encoder).block[1].layer[-1].mlp
    layer = model.model.layers[1]
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


def saved(folder, family="mixtral", **form):
    model = tiny_model(family)
    model.save_pretrained(folder, **form)
    return model
