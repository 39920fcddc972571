"""Pretrained backbones, against `transformers`."""

import json

import jax
import numpy as np
import pytest

from metacurv_jax import models
from metacurv_jax.core.backends import select_backend
from metacurv_jax.models.pretrained import find_backbone
from tests.backbones import write_backbone
from tests.helpers import KEY


def assert_matches_transformers(name, sizes, **options):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    files = find_backbone(name)
    model = transformers.AutoModel.from_pretrained(files.config.parent).eval()
    preprocessor = json.loads(files.preprocessor.read_text())
    for size in sizes:
        images = np.random.default_rng(0).random((2, size, size, 3), np.float32)
        pixels = np.float32((images - preprocessor["image_mean"]) / preprocessor["image_std"])
        with torch.no_grad():
            outputs = model(torch.tensor(pixels).permute(0, 3, 1, 2), **options)
        features = jax.jit(models.Backbone.__call__)(models.load_backbone(name, size), images)
        np.testing.assert_allclose(features, outputs.last_hidden_state[:, 0], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_dinov2_small_matches_transformers(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 60)
    assert_matches_transformers("facebook/dinov2-small", (112, 224))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("class_name", "config_changes", "options"),
    [
        ("ViTForImageClassification", {"qkv_bias": False}, {"interpolate_pos_encoding": True}),
        ("Dinov2Model", {"use_swiglu_ffn": True, "layerscale_value": 0.5}, {}),
    ],
)
def test_saved_model_matches_transformers(tmp_path, class_name, config_changes, options):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"patch_size": 4, "image_size": 12, "initializer_range": 0.3}
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**sizes, **config_changes))
    model.to(torch.bfloat16).save_pretrained(write_backbone(tmp_path))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    assert_matches_transformers(tmp_path, (8, 12, 20), **options)


def test_class_token_alone_equals_that_of_the_whole_block(tmp_path):
    backbone = models.load_backbone(write_backbone(tmp_path), 8)
    variables = {"params": jax.tree.map(lambda leaf: leaf[0], backbone.params["blocks"])}
    tokens, adapter = (np.random.default_rng(0).normal(size=s) for s in ((2, 5, 16), (16, 16)))

    def apply_block(is_last):
        return backbone.block.apply(
            variables, tokens, is_last=is_last, adapter_fn=lambda _, x: 0.1 * x @ adapter
        )

    jitted = jax.jit(apply_block, static_argnums=0)
    with select_backend("gpu"):
        expected = jitted(False)
    np.testing.assert_allclose(jitted(False), expected, atol=1e-5)
    np.testing.assert_allclose(jitted(True), expected[:, :1], atol=1e-5)


def test_adapters_start_at_the_frozen_features_and_are_the_only_parameters(tmp_path):
    backbone = models.load_backbone(write_backbone(tmp_path), 8)
    images = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
    adapted = models.AdaptedBlocks(backbone, block_count=2, rank=3)
    features, variables = jax.jit(adapted.init_with_output)(KEY, backbone.apply_prefix(images, 2))
    np.testing.assert_allclose(features, jax.jit(backbone.__call__)(images), atol=1e-5)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables)) == 2 * 2 * 2 * 3 * 16


@pytest.mark.parametrize(
    ("config_changes", "size", "message"),
    [
        ({"model_type": "resnet"}, 8, "model_type is 'resnet'"),
        ({"num_hidden_layers": 3}, 8, "no entry 'encoder.layer.2"),
        ({}, 10, "multiple of its patch size, 4, got 10"),
    ],
)
def test_unsupported_checkpoint_is_refused(tmp_path, config_changes, size, message):
    with pytest.raises(ValueError, match=message):
        models.load_backbone(write_backbone(tmp_path, **config_changes), size)


def test_truncated_or_missing_weights_are_named(tmp_path):
    path = write_backbone(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match="Cannot load the backbone"):
        models.load_backbone(tmp_path, 8)
    path.unlink()
    with pytest.raises(OSError, match=r"has no model\.safetensors"):
        models.load_backbone(tmp_path, 8)
