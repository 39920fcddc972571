import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metacurv_jax as mc
from metacurv_jax import models
from tests.helpers import KEY


@pytest.mark.parametrize(
    ("model", "image_size", "feature_count", "param_count"),
    [
        (models.Conv4(None), 84, 1600, 0.113e6),
        (models.Conv4(None, pooled=False), 28, 64, 0.113e6),
        (models.ResNet12(None), 84, 512, 8.0e6),
        (models.WideResNet(None), 32, 640, 36.5e6),
    ],
)
def test_model_sizes_match_published_values(model, image_size, feature_count, param_count):
    network, images = mc.from_flax(model), jnp.zeros((2, image_size, image_size, 3))
    params = jax.eval_shape(network.init, KEY, images)
    actual_count = sum(leaf.size for leaf in jax.tree.leaves(params))
    assert actual_count == pytest.approx(param_count, rel=0.005)
    assert jax.eval_shape(network.bind_inputs(images), params).shape == (2, feature_count)


@pytest.mark.parametrize("depth", [4, 12])
def test_invalid_wide_resnet_depth_is_rejected(depth):
    with pytest.raises(ValueError, match=rf"must be 6n \+ 4 with n >= 1, got {depth}"):
        jax.eval_shape(models.WideResNet(None, depth=depth).init, KEY, jnp.zeros((1, 8, 8, 3)))


@pytest.mark.parametrize("initializer", ["pytorch", "kaiming"])
def test_initializer_has_the_distribution_of_pytorch(initializer):
    # Group normalization keeps the biases. The shortcut has a 1×1 kernel.
    model = models.ResNet12(64, width=64, multiples=(1,), norm="group", initializer=initializer)
    params = jax.jit(mc.from_flax(model).init)(KEY, jnp.zeros((1, 2, 2, 32)))
    layers = {name: layer for name, layer in params.items() if "kernel" in layer}
    assert len(layers) == 5
    for name, layer in layers.items():
        kernel, bias = np.asarray(layer["kernel"]), np.asarray(layer["bias"])
        bound = (kernel.size / kernel.shape[-1]) ** -0.5
        assert 0.8 * bound < abs(bias).max() <= bound
        if initializer == "kaiming" and name != "head":
            expected_stddev = (2 * kernel.shape[-2] / kernel.size) ** 0.5
            assert abs(kernel).max() > 3 * expected_stddev  # Neither uniform nor truncated.
        else:
            expected_stddev = bound / 3**0.5
            assert abs(kernel).max() == pytest.approx(bound, rel=0.01)
        assert kernel.std() == pytest.approx(expected_stddev, rel=0.05)
        assert abs(kernel.mean()) < 0.1 * expected_stddev
