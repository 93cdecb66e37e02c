"""Tiny models with random weights, in the files and under the names that their publishers use."""

import json

import numpy as np
import safetensors.numpy

WIDTH, HEADS, PATCH, GRID, DEPTH = 8, 2, 4, 3, 2


def write_model(folder, config, shapes, seed=0):
    rng = np.random.default_rng(seed)
    weights = {name: rng.normal(0, 0.4, shape).astype("f4") for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return weights


def write_dinov2(folder, seed=0, **changes):
    config = {
        "model_type": "dinov2",
        "hidden_size": WIDTH,
        "num_hidden_layers": DEPTH,
        "num_attention_heads": HEADS,
        "mlp_ratio": 2,
        "patch_size": PATCH,
        "layer_norm_eps": 1e-6,
        "hidden_act": "gelu",
    }
    layers = {
        "embeddings.patch_embeddings.projection": (WIDTH, 3, PATCH, PATCH),
        "layernorm": (WIDTH,),
    }
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 1 + GRID**2, WIDTH),
    }
    for block in (f"encoder.layer.{index}." for index in range(DEPTH)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}attention.{name}"] = (WIDTH, WIDTH)
        layers[block + "mlp.fc1"] = (2 * WIDTH, WIDTH)
        layers[block + "mlp.fc2"] = (WIDTH, 2 * WIDTH)
        for index in (1, 2):
            layers[f"{block}norm{index}"] = shapes[f"{block}layer_scale{index}.lambda1"] = (WIDTH,)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return write_model(folder, config | changes, shapes, seed)
