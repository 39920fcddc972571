"""Writes the predictions of a stored run or, without one, of a pretrained backbone."""

import sys

from experiments.configuration.loading import load_config
from experiments.inference.export import check_export_paths
from experiments.inference.input_readers import Source, list_paths
from experiments.inference.pretrained_classifier import fit_classifier
from experiments.runs import Run
from experiments.utils import runtime
from experiments.utils.csv_writer import to_csv


def write_predictions(
    workdir: str | None,
    support: Source,
    query_path: str | None,
    export_path: str | None,
    *,
    backbone: str | None = None,
    overwrite: bool = False,
) -> None:
    """Starts JAX, adapts a model, and writes its predictions as CSV to standard output.

    Args:
        workdir: The work directory of a trained run, or None for `fit_classifier`.
        support: As for `Run.adapt`.
        query_path: The examples to predict, or None.
        export_path: The file for `Predictor.export`, or None.
        backbone: Replaces `model.backbone`, which for a run must have the same weights.
        overwrite: As for `Predictor.export`.

    Raises:
        ValueError: If the run is a policy, the examples do not match the model, or the export
            would replace an input or a file of the user's.
    """
    run = Run(workdir) if workdir else None
    config = run.config if run else load_config("folder")
    if backbone and not config.model.backbone:
        raise ValueError(f"--backbone has no effect, because {workdir} has no backbone. Remove it.")
    config.model.backbone = backbone or config.model.backbone
    if export_path:
        inputs = (
            run.list_input_paths(support) if run else [config.model.backbone, *list_paths(support)]
        )
        inputs = [*inputs, *([query_path] if query_path else [])]
        check_export_paths(export_path, overwrite=overwrite, inputs=inputs)
    runtime.start_jax(config)
    predictor = run.adapt(support) if run else fit_classifier(config, support)
    predictions = predictor.label(query_path) if query_path else []
    if export_path:
        predictor.export(export_path, overwrite=overwrite)
    if predictions:
        text = to_csv(predictions[0]._fields, predictions)
        # File names that are not valid UTF-8 keep their bytes.
        sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
