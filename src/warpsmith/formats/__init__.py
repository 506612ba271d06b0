"""Weight formats: each one's Python decoder beside its device reader."""

from warpsmith.formats.encoders import encodable, quantize, width_multiple
from warpsmith.formats.quant_formats import QUANT_FORMATS
from warpsmith.formats.quantized import Quantized, copy, empty, packed_bytes
from warpsmith.formats.weights import (
    ELEMENTS,
    MAX_LOAD_BYTES,
    Matrix,
    Reader,
    Weight,
    describe,
    flatten,
    in_step,
    is_aligned,
    plain,
    reader_of,
    rows_of,
    title_of,
    unflatten,
)

__all__ = [
    "ELEMENTS",
    "MAX_LOAD_BYTES",
    "QUANT_FORMATS",
    "Matrix",
    "Quantized",
    "Reader",
    "Weight",
    "copy",
    "describe",
    "empty",
    "encodable",
    "flatten",
    "in_step",
    "is_aligned",
    "packed_bytes",
    "plain",
    "quantize",
    "reader_of",
    "rows_of",
    "title_of",
    "unflatten",
    "width_multiple",
]
