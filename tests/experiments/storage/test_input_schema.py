"""The stored description of inputs. Stored runs depend on these literal values."""

import pytest

from experiments.storage import input_schema
from metacurv_jax.data import ImageFormat
from metacurv_jax.data.column_encoding import ColumnEncoding

IMAGE_FORMAT = ImageFormat(size=28, zoom=1.5, grey=True, invert=False, revision=1)


@pytest.mark.parametrize(
    ("image_format", "stored_format"),
    [
        (IMAGE_FORMAT, [28, 1.5, True, False]),
        (ImageFormat(32), [32, None, False, False, 2]),
        (None, None),
    ],
)
def test_input_spec_encoding_matches_format_1(image_format, stored_format):
    fields = {"kind": "images", "shape": (28, 28, 1), "image_format": image_format}
    fields |= {"mean": (0.5,), "scale": (2.0,), "columns": ("age",), "unit_length": True}
    stored = {"kind": "images", "shape": [28, 28, 1], "form": stored_format}
    stored |= {"mean": [0.5], "scale": [2.0], "columns": ["age"], "unit_length": True}
    assert input_schema.encode_input_spec(fields) == stored
    decoded = input_schema.decode_input_spec(stored)
    assert decoded == fields and type(decoded["image_format"]) is type(image_format)


def test_export_metadata_extends_format_1():
    metadata = input_schema.encode_export_metadata(
        labels=["a", "b"],
        shape=(28, 28, 1),
        dtype="uint8",
        image_format=IMAGE_FORMAT,
        columns=(),
        encodings=(),
        jax_version="0.10.2",
    )
    assert metadata == {
        "labels": ["a", "b"],
        "shape": [28, 28, 1],
        "dtype": "uint8",
        "image": {"size": 28, "zoom": 1.5, "grey": True, "invert": False},
        "columns": [],
        "dates": [],
        "categories": {},
        "jax_version": "0.10.2",
    }


def test_column_encodings_have_stable_keys():
    encodings = (
        ColumnEncoding("category", ("a", "b")),
        ColumnEncoding("date", (), ("week",), True, True),
    )
    fields = {"image_format": None, "encodings": encodings, "decimal_mark": ","}
    keys = ("kind", "categories", "cycles", "day_first", "missing_indicator")
    stored_encodings = [
        dict(zip(keys, ("category", ["a", "b"], [], None, False), strict=True)),
        dict(zip(keys, ("date", [], ["week"], True, True), strict=True)),
    ]
    stored = {"form": None, "encodings": stored_encodings, "decimal_mark": ","}
    assert input_schema.encode_input_spec(fields) == stored
    assert input_schema.decode_input_spec(stored) == fields
