"""Gives a run of release 0.1.0 the method that it was trained with."""

import dataclasses
import functools
from collections.abc import Callable

import jax

import metacurv_jax as mc
from metacurv_jax import data
from metacurv_jax.adaptation.axis_roles import ModelLayout, use_model_layout
from metacurv_jax.adaptation.masks import ForwardMask, Mask
from metacurv_jax.algorithms.leo import LeoObjective
from metacurv_jax.core.interpreter import stage_function
from metacurv_jax.core.tree_utils import get_layer_path, get_leaf_paths
from metacurv_jax.core.types import PyTree
from metacurv_jax.data.augmentation_ops.transforms import SHOT_VIEW_AUGMENTATIONS

# That release made every factor of up to this many rows full, regardless of its parameter's size.
_MAX_FULL_SIZE = 4096


def with_stored_curvature(method: mc.Method, name: str) -> mc.Method:
    """Returns `method`, whose name is `name`, with the factor sizes and roles of release 0.1.0."""
    if name not in ("mc1", "mc2"):
        return method
    rule = mc.method(name, max_full_size=_MAX_FULL_SIZE).rule

    def init(params: PyTree, rate: float) -> PyTree:
        # That release inferred roles from the parameters alone, so it had no stacked axes.
        with use_model_layout(ModelLayout(get_roles=dict, get_head_paths=set)):
            return rule.init(params, rate)

    return dataclasses.replace(method, rule=rule._replace(init=init))


class _MeanLossLeoObjective(LeoObjective):
    """LEO with both inner loops on the mean support loss."""

    def get_support_loss_scale(self, class_mask: jax.Array | None) -> int:
        return 1


def with_stored_objective(method: mc.Method) -> mc.Method:
    """Returns `method` with release 0.1.0's inner loss for LEO, which its learned rates suit."""
    if method.objective is not LeoObjective:
        return method
    return dataclasses.replace(method, objective=_MeanLossLeoObjective)


def with_stored_pretraining(shot: mc.ShotPretraining) -> mc.ShotPretraining:
    """Returns `shot` with the views and the constant projector of release 0.1.0."""
    view = data.augmentation(*SHOT_VIEW_AUGMENTATIONS)
    return dataclasses.replace(shot, view=view, projector_seed=0, projector_rate=0.0)


def with_stored_head(method: mc.Method) -> mc.Method:
    """Returns `method` with release 0.1.0's meaning of the masks "head" and "body"."""

    def convert_mask(mask: Mask) -> Mask:
        if mask not in ("head", "body"):
            return mask
        return ForwardMask(functools.partial(_select_stored_head, is_selected=mask == "head"))

    adapts, frozen = map(convert_mask, (method.adapts, method.frozen))
    return dataclasses.replace(method, adapts=adapts, frozen=frozen)


def _select_stored_head(
    params: PyTree, forward: Callable[[PyTree], PyTree], *, is_selected: bool
) -> PyTree:
    """The head is the module named `head`, or else the layer whose first use comes last."""
    paths, head_path = get_leaf_paths(params), ["head"]
    if "head" not in params:
        staged = stage_function(forward, params, replacements={})
        indices = {id(eqn): index for index, eqn in enumerate(staged.residual_equations)}
        first_uses = [
            min((indices[id(eqn)] for eqn in staged.get_uses(index) if eqn), default=-1)
            for index in range(len(paths))
        ]
        head_path = list(get_layer_path(paths[first_uses.index(max(first_uses))]))
    flags = [(list(path[: len(head_path)]) == head_path) == is_selected for path in paths]
    return jax.tree.unflatten(jax.tree.structure(params), flags)
