"""The description of a run's inputs. It is stored with the run, so prediction needs no dataset."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from experiments.storage import input_schema
from metacurv_jax.data import ImageFormat
from metacurv_jax.data.column_encoding import ColumnEncoding, expand_values

InputKind: TypeAlias = Literal[
    "sinusoid", "images", "features", "table", "regression", "environment"
]

# float32 rounds a value of this many scales by up to 0.00025 scales.
_MAX_FLOAT32_OFFSET = 4096


class BackboneSpec(NamedTuple):
    """The pretrained encoder between a run's images and its model.

    Attributes:
        name: The value of `model.backbone` in training.
        digest: The SHA-256 hash of its files.
        block_count: The number of last blocks that have adapters, and so belong to the model.
        image_shape: The shape of one image.
    """

    name: str
    digest: str
    block_count: int
    image_shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class InputSpec:
    """The kind and shape of one example, and the preprocessing of a raw example.

    Attributes:
        kind: The kind of data, which determines the task type.
        shape: The shape of one input of the model, without a batch axis.
        image_format: How image files are decoded. None if the data was not read from image files.
        mean: The training split's mean of each feature. For a table, the target's comes last.
        scale: The divisor of each centered feature, in the same order, or one for all features.
        columns: The names of a table's feature columns.
        unit_length: Whether each vector is scaled to length 1, as LEO's embeddings are.
        encodings: The encoding of each of `columns`. If it is empty, each is one required number.
        decimal_mark: The decimal mark of the training table, if its cells determine one.
        output_count: The number of regression targets of an example.
        backbone: The encoder whose outputs have `shape`, or None if the model takes the examples.
    """

    kind: InputKind
    shape: tuple[int, ...]
    image_format: ImageFormat | None = None
    mean: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    columns: tuple[str, ...] = ()
    unit_length: bool = False
    encodings: tuple[ColumnEncoding, ...] = ()
    decimal_mark: str | None = None
    output_count: int = 1
    backbone: BackboneSpec | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "InputSpec":
        """Restores a spec from `stored`, the result of `to_json` as read from run.json."""
        fields = input_schema.decode_input_spec(stored)
        if backbone := fields.get("backbone"):
            fields["backbone"] = BackboneSpec(**backbone)
        return cls(**fields)

    def to_json(self) -> dict[str, Any]:
        """Returns the fields under their names in run.json."""
        return input_schema.encode_input_spec(dataclasses.asdict(self))

    @property
    def has_images(self) -> bool:
        """Whether the examples are uint8 images of shape (height, width, channels)."""
        return self.kind == "images"

    @property
    def has_features(self) -> bool:
        """Whether the tasks are classification of given features, or of a backbone's."""
        return self.kind == "features" or self.backbone is not None

    @property
    def raw_shape(self) -> tuple[int, ...]:
        """The shape of one example before preprocessing. A table has one value for each column."""
        if self.backbone:
            return self.backbone.image_shape
        return (len(self.encodings),) if self.encodings else self.shape

    @property
    def needs_float64(self) -> bool:
        """Whether raw values, such as Unix times, vary too little for float32 to resolve them."""
        has_dates = any(encoding.kind == "date" for encoding in self.encodings)
        return has_dates or bool((np.abs(self.mean) / self.scale).max() > _MAX_FLOAT32_OFFSET)

    def standardize(self, examples: Any) -> Any:
        """Encodes, centers and scales raw features. A table's missing values get the mean.

        Args:
            examples: A NumPy or JAX array of shape (count, *raw_shape), or a table's rows with
                the target as an additional last column.

        Returns:
            A float32 array of shape (count, *shape), or with the target as a last column.
        """
        xp = examples.__array_namespace__()
        if self.encodings:
            examples = expand_values(
                examples, (*self.encodings, ColumnEncoding())[: examples.shape[1]]
            )
        if self.unit_length:
            examples = examples / (examples * examples).sum(-1, keepdims=True) ** 0.5
        width = math.prod(examples.shape[1:])
        mean, scale = (np.array([values[:width]]) for values in (self.mean, self.scale))
        standardized = (examples.reshape(-1, width) - mean) / scale
        if self.encodings:
            standardized = xp.where(xp.isnan(standardized), 0, standardized)
        return standardized.astype(np.float32).reshape(examples.shape)
