"""Small random checkpoints in the format of Hugging Face's DINOv2."""

import json

import numpy as np
import safetensors.numpy

WIDTH, PATCH_SIZE, DEPTH = 16, 4, 2


def write_backbone(directory, seed=0, **config_changes):
    """Writes a checkpoint for images of 12 pixels, and returns its directory."""
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 10, WIDTH),
    }
    layers = {
        "embeddings.patch_embeddings.projection": (WIDTH, 3, PATCH_SIZE, PATCH_SIZE),
        "layernorm": (WIDTH,),
    }
    for prefix in (f"encoder.layer.{index}." for index in range(DEPTH)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{prefix}attention.{name}"] = WIDTH, WIDTH
        layers |= {f"{prefix}mlp.fc1": (32, WIDTH), f"{prefix}mlp.fc2": (WIDTH, 32)}
        layers |= {f"{prefix}norm{index}": (WIDTH,) for index in (1, 2)}
        shapes |= {f"{prefix}layer_scale{index}.lambda1": (WIDTH,) for index in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(seed)
    weights = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    config = {"model_type": "dinov2", "hidden_act": "gelu", "num_channels": 3, "image_size": 12}
    config |= {"hidden_size": WIDTH, "patch_size": PATCH_SIZE, "num_hidden_layers": DEPTH}
    config |= {"num_attention_heads": 2, "mlp_ratio": 2, "layer_norm_eps": 1e-6}
    directory.mkdir(exist_ok=True)
    safetensors.numpy.save_file(weights, directory / "model.safetensors", {"format": "pt"})
    (directory / "config.json").write_text(json.dumps(config | config_changes))
    preprocessor = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return directory
