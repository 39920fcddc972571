"""A model that has adapted to a support set. It predicts new examples, and can be exported."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments.builders.image_encoder import ImageEncoder
from experiments.builders.task_types.base import SupervisedTaskType
from experiments.inference.export import write_export
from experiments.inference.input_readers import Query, Source, SupportTasks, read_queries
from experiments.utils import file_io
from metacurv_jax.data.sampling import to_model_inputs

# Every batch is padded to this size, so that an example's rounding is the same in any batch.
_BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Predictor(abc.ABC):
    """The result of `Run.adapt`.

    Attributes:
        labels: The class names, in the order of the outputs. Empty for regression.
        task_type: The run's task type, with its input spec.
        tasks: The tasks that the support set names.
    """

    labels: list[str]
    task_type: SupervisedTaskType
    tasks: SupportTasks

    def label(self, queries: Source) -> list[Any]:
        """Predicts the class or the target of each example.

        Args:
            queries: A file, a directory, a list of paths, or an array of examples.

        Returns:
            A named tuple for each example: `Prediction(file, label, probability)` for
            classification, `Estimate(row, prediction)` for regression, and
            `TaskEstimate(row, prediction, task)` if the support set has several tasks.

        Raises:
            ValueError: If the examples do not match the run's, a task has no support rows, or an
                output is not finite.
        """
        return [self._make_record(*result) for result in self._predict_queries(queries)]

    def __call__(self, queries: Source) -> np.ndarray:
        """Predicts the outputs for each example.

        Args:
            queries: As for `label`.

        Returns:
            Class probabilities of shape (count, classes), or targets of shape (count, outputs).

        Raises:
            ValueError: As for `label`.
        """
        return np.array([outputs for _, outputs in self._predict_queries(queries)])

    @abc.abstractmethod
    def export(self, path: file_io.PathLike, *, overwrite: bool = False) -> None:
        """Serializes the predictor with `jax.export`, for any batch size.

        The exported function takes uint8 images or raw features, and returns what `__call__` does.
        Features are float32, unless the run's data needs float64, as Unix times do.

        Args:
            path: The file to write. `<path>.json` gets the labels, a description of the inputs
                and the version of JAX.
            overwrite: Whether to replace existing files other than earlier exports.

        Raises:
            ValueError: If a file may not be replaced, or the support set has several tasks.
        """

    @abc.abstractmethod
    def _compute_outputs(self, queries: Iterator[Query]) -> Iterator[tuple[list[Query], Any]]:
        """Yields consecutive batches of `queries`, each with its outputs, (count, outputs)."""

    def _make_record(self, query: Query, outputs: np.ndarray) -> Any:
        return self.task_type.make_prediction(query.name, outputs, self.labels)

    def _predict_queries(self, source: Source) -> Iterator[tuple[Query, np.ndarray]]:
        """Yields each query with its decoded outputs."""
        queries = read_queries(source, self.task_type.input_spec, self.tasks)
        for batch, outputs in self._compute_outputs(queries):
            if not (is_finite := np.isfinite(outputs).all(axis=1)).all():
                raise ValueError(
                    f"The outputs for the query {batch[is_finite.argmin()].name} are not finite. "
                    "Check the scale of the support set and of the queries."
                )
            yield from zip(batch, self.task_type.decode_outputs(outputs), strict=True)


@dataclasses.dataclass(frozen=True)
class SingleTaskPredictor(Predictor):
    """A model that has adapted once, to the whole support set.

    Attributes:
        apply_fn: Maps model inputs, (count, *input_spec.shape), to outputs, (count, outputs).
        input_paths: The files and directories that an export must not replace.
        encoder: The backbone that maps images to the model's inputs, or None.
    """

    apply_fn: Callable[[jax.Array], jax.Array]
    input_paths: Sequence[file_io.PathLike]
    encoder: ImageEncoder | None = None

    def export(self, path: file_io.PathLike, *, overwrite: bool = False) -> None:
        """Writes the adapted model; see `Predictor.export`."""
        write_export(
            path,
            self.apply_fn,
            self.labels,
            self.task_type,
            overwrite=overwrite,
            inputs=self.input_paths,
            encoder=self.encoder,
        )

    def _compute_outputs(self, queries: Iterator[Query]) -> Iterator[tuple[list[Query], Any]]:
        while batch := list(itertools.islice(queries, _BATCH_SIZE)):
            examples = [query.example for query in batch]
            if self.encoder:
                examples = list(self.encoder.encode(np.array(examples)))
            padded = np.array(examples + examples[:1] * (_BATCH_SIZE - len(examples)))
            outputs = self.apply_fn(to_model_inputs(jnp.asarray(padded)))
            yield batch, np.asarray(outputs, np.float64)[: len(batch)]
