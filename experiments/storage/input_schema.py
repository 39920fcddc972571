"""The stored description of a run's inputs, in `run.json` and beside an export.

The rules of `schema` apply: each table maps a Python name to a stored name that never changes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from metacurv_jax.data import ImageFormat
from metacurv_jax.data.column_encoding import ColumnEncoding

_INPUT_SPEC_KEYS = {
    "kind": "kind",
    "shape": "shape",
    "image_format": "form",
    "mean": "mean",
    "scale": "scale",
    "columns": "columns",
    "unit_length": "unit_length",
    "encodings": "encodings",
    "decimal_mark": "decimal_mark",
    "output_count": "output_count",
    "backbone": "backbone",
}
# These values are not stored, so that a resumed run of format 1 keeps its record.
_OMITTED_VALUES = {"encodings": (), "decimal_mark": None, "output_count": 1, "backbone": None}
_BACKBONE_KEYS = {
    "name": "name",
    "digest": "sha256",
    "block_count": "adapted_blocks",
    "image_shape": "image_shape",
}
_COLUMN_ENCODING_KEYS = {
    "kind": "kind",
    "categories": "categories",
    "cycles": "cycles",
    "day_first": "day_first",
    "has_missing_indicator": "missing_indicator",
}
# `run.json` stores the values as a list in this order, and `<export>.json` under these names.
_IMAGE_FORMAT_KEYS = {
    "size": "size",
    "zoom": "zoom",
    "grey": "grey",
    "invert": "invert",
    "revision": "revision",
}


def encode_input_spec(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the fields of an `InputSpec` to the `data.inputs` object of `run.json`.

    Args:
        fields: The values by field name.

    Returns:
        The JSON object, with lists for tuples.
    """
    values = {
        name: value
        for name, value in fields.items()
        if (name, value) not in _OMITTED_VALUES.items()
    }
    if "encodings" in values:
        values["encodings"] = [
            _encode_fields(x, _COLUMN_ENCODING_KEYS) for x in fields["encodings"]
        ]
    if "backbone" in values:
        values["backbone"] = _encode_fields(values["backbone"], _BACKBONE_KEYS)
    if image_format := values["image_format"]:
        values["image_format"] = list(_encode_image_format(image_format).values())
    return {_INPUT_SPEC_KEYS[name]: _to_json_value(value) for name, value in values.items()}


def decode_input_spec(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Inverts `encode_input_spec`.

    Args:
        stored: The `data.inputs` object of `run.json`.

    Returns:
        The keyword arguments of `InputSpec`, with tuples for lists. `image_format` is an
        `ImageFormat` or None. A field that an early run lacks, such as `unit_length`, is omitted.
    """
    fields = _decode_fields(stored, _INPUT_SPEC_KEYS)
    if "encodings" in fields:
        fields["encodings"] = tuple(
            ColumnEncoding(**_decode_fields(x, _COLUMN_ENCODING_KEYS)) for x in fields["encodings"]
        )
    if "backbone" in fields:
        fields["backbone"] = _decode_fields(fields["backbone"], _BACKBONE_KEYS)
    if values := fields["image_format"]:
        stored_format = dict(zip(_IMAGE_FORMAT_KEYS, values, strict=False))
        stored_format.setdefault("revision", 1)
        fields["image_format"] = ImageFormat(**stored_format)
    return fields


def get_backbone_digest(data_record: Mapping[str, Any]) -> str | None:
    """Returns the digest of the backbone's weights in the `data` entry of `run.json`, if any."""
    backbone = data_record.get("inputs", {}).get(_INPUT_SPEC_KEYS["backbone"])
    return backbone and backbone[_BACKBONE_KEYS["digest"]]


def encode_export_metadata(
    *,
    labels: Sequence[str],
    shape: Sequence[int],
    dtype: str,
    image_format: ImageFormat | None,
    columns: Sequence[str],
    encodings: Sequence[ColumnEncoding],
    jax_version: str,
) -> dict[str, Any]:
    """Builds the content of `<export>.json`.

    Args:
        labels: The class of each output. Empty for regression.
        shape: The shape of one input example, without the batch axis.
        dtype: The name of the inputs' dtype, such as `"uint8"`.
        image_format: The preprocessing that image files need, or None.
        columns: A table's feature columns in input order. Empty for other data.
        encodings: The encoding of each of `columns`, or none if they are all plain numbers.
        jax_version: The version of JAX that serialized the model. Older ones may not load it.

    Returns:
        The JSON object.
    """
    encoding_by_column = dict(zip(columns, encodings, strict=False))
    return {
        "labels": list(labels),
        "shape": list(shape),
        "dtype": dtype,
        "image": _encode_image_format(image_format) if image_format else None,
        "columns": list(columns),
        "dates": [name for name, x in encoding_by_column.items() if x.kind == "date"],
        "categories": {
            name: list(x.categories) for name, x in encoding_by_column.items() if x.categories
        },
        "jax_version": jax_version,
    }


def _encode_image_format(image_format: ImageFormat) -> dict[str, Any]:
    stored = _encode_fields(image_format, _IMAGE_FORMAT_KEYS)
    if image_format.revision == 1:  # That revision predates the key.
        del stored["revision"]
    return stored


def _encode_fields(record: Any, key_by_name: Mapping[str, str]) -> dict[str, Any]:
    return {key: _to_json_value(getattr(record, name)) for name, key in key_by_name.items()}


def _decode_fields(stored: Mapping[str, Any], key_by_name: Mapping[str, str]) -> dict[str, Any]:
    return {
        name: tuple(stored[key]) if isinstance(stored[key], list) else stored[key]
        for name, key in key_by_name.items()
        if key in stored
    }


def _to_json_value(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
