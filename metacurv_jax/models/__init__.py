"""The architectures of the papers as Linen modules, and pretrained backbones."""

from metacurv_jax.models.backbone import AdaptedBlocks, Backbone
from metacurv_jax.models.conv4 import Conv4
from metacurv_jax.models.leo import LEO
from metacurv_jax.models.mlp import MLP
from metacurv_jax.models.pretrained import load_backbone
from metacurv_jax.models.projection import Projection, WideDeep
from metacurv_jax.models.resnet import ResNet12, WideResNet

__all__ = [
    "LEO",
    "MLP",
    "AdaptedBlocks",
    "Backbone",
    "Conv4",
    "Projection",
    "ResNet12",
    "WideDeep",
    "WideResNet",
    "load_backbone",
]
