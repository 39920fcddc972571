"""A classifier without a run: logistic regression on a pretrained backbone's features."""

import jax
from ml_collections import ConfigDict

from experiments.builders.image_encoder import attach_backbone, get_encoder
from experiments.builders.input_spec import InputSpec
from experiments.builders.task_types.classification import Classification
from experiments.inference.input_readers import (
    Source,
    SupportTasks,
    Targets,
    list_paths,
    read_support,
)
from experiments.inference.predictor import SingleTaskPredictor
from metacurv_jax.baselines.classification import fit_logistic_regression
from metacurv_jax.core.array_utils import normalize_rows
from metacurv_jax.data import ImageFormat

_INVERSE_REGULARIZATION = 100.0


def fit_classifier(
    config: ConfigDict, support: Source, targets: Targets | None = None
) -> SingleTaskPredictor:
    """Fits a classifier to labeled images.

    Args:
        config: The source of `model.backbone` and `data.size`.
        support: As for `Run.adapt`.
        targets: As for `Run.adapt`.

    Raises:
        ValueError: If `support` does not have images of at least two classes.
        OSError: If the backbone cannot be found.
    """
    size = config.data.size
    image_spec = InputSpec("images", (size, size, 3), ImageFormat(size, zoom=None))
    images, raw_labels, _ = read_support(support, targets, image_spec, config)
    labels, class_names = Classification(image_spec).encode_targets(raw_labels, len(images))
    input_spec = attach_backbone(config, image_spec)
    encoder = get_encoder(config.model.backbone, input_spec)
    features = normalize_rows(encoder.encode(images))
    fit = jax.jit(fit_logistic_regression, static_argnums=2)
    kernel, bias = fit(features, labels, len(class_names), _INVERSE_REGULARIZATION)
    return SingleTaskPredictor(
        class_names,
        Classification(input_spec),
        SupportTasks(config.data.task, frozenset()),
        jax.jit(lambda queries: normalize_rows(queries) @ kernel + bias[None]),
        [config.model.backbone, *list_paths(support)],
        encoder,
    )
