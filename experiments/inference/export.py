"""Serializes an adapted model, with its preprocessing, in the format of `jax.export`."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from experiments.builders.image_encoder import ImageEncoder
from experiments.builders.task_types.base import SupervisedTaskType
from experiments.storage import input_schema
from experiments.utils import file_io
from metacurv_jax.data.sampling import to_model_inputs

_OUTPUT_OWNER = "export"


def check_export_paths(
    path: file_io.PathLike, *, overwrite: bool, inputs: Sequence[file_io.PathLike]
) -> None:
    """Applies `file_io.check_output` to both files of an export, before either is written."""
    for output_path in _list_output_paths(path):
        file_io.check_output(output_path, overwrite=overwrite, inputs=inputs, owner=_OUTPUT_OWNER)


def write_export(
    path: file_io.PathLike,
    apply_fn: Callable[[jax.Array], jax.Array],
    labels: Sequence[str],
    task_type: SupervisedTaskType,
    *,
    overwrite: bool,
    inputs: Sequence[file_io.PathLike],
    encoder: ImageEncoder | None = None,
) -> None:
    """Writes a function from raw examples to decoded outputs, and its description.

    Args:
        path: The file for the function. The description goes to `<path>.json`.
        apply_fn: Maps model inputs, (count, *input_spec.shape), to outputs, (count, outputs).
        labels: The class of each output. Empty for regression.
        task_type: The run's task type, with its input spec.
        overwrite: As for `file_io.write_output`.
        inputs: As for `file_io.write_output`.
        encoder: The run's backbone, whose weights the export then contains.

    Raises:
        ValueError: If `check_export_paths` fails.
    """
    check_export_paths(path, overwrite=overwrite, inputs=inputs)
    input_spec = task_type.input_spec
    dtype = "uint8" if input_spec.has_images else "float32"
    preprocess: Callable[[jax.Array], jax.Array]
    preprocess = to_model_inputs if input_spec.has_images else input_spec.standardize
    if encoder:
        preprocess = encoder.apply
    if input_spec.needs_float64:
        # The model is lowered first, so that only its pre- and postprocessing are in float64.
        dtype, apply_fn = "float64", _export_function(apply_fn, input_spec.shape, "float32").call

    def predict(examples: jax.Array) -> jax.Array:
        outputs = apply_fn(preprocess(examples))
        return task_type.decode_outputs(outputs.astype(dtype) if dtype == "float64" else outputs)

    with jax.enable_x64(input_spec.needs_float64 or jax.config.jax_enable_x64):
        exported = _export_function(predict, input_spec.raw_shape, dtype)
    metadata = input_schema.encode_export_metadata(
        labels=labels,
        shape=input_spec.raw_shape,
        dtype=dtype,
        image_format=input_spec.image_format,
        columns=input_spec.columns,
        encodings=input_spec.encodings,
        jax_version=jax.__version__,
    )
    contents = bytes(exported.serialize()), file_io.encode_json(metadata)
    for output_path, content in zip(_list_output_paths(path), contents, strict=True):
        file_io.write_output(
            output_path, content, overwrite=overwrite, inputs=inputs, owner=_OUTPUT_OWNER
        )


def _list_output_paths(path: file_io.PathLike) -> list[file_io.AnyPath]:
    model_path = file_io.to_path(path)
    return [model_path, model_path.parent / f"{model_path.name}.json"]


def _export_function(
    function: Callable[[jax.Array], jax.Array], example_shape: tuple[int, ...], dtype: str
) -> jax.export.Exported:
    shape = (*jax.export.symbolic_shape("examples"), *example_shape)
    export_fn = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))
    return export_fn(jax.ShapeDtypeStruct(shape, np.dtype(dtype)))
