"""Many messages' fields at once, written big-endian at the places that a field table gives."""

import numpy as np

from tickcap.support.jit import kernel, store_be
from tickcap.wire.fields import Fields


@kernel
def _store(data: np.ndarray, start: np.ndarray, size: int, values: np.ndarray) -> None:
    for i in range(len(start)):
        store_be(data, start[i], size, values[i])


def write_fields(data: np.ndarray, start: np.ndarray, fields: Fields, values: dict) -> None:
    """Fill in those fields, of the messages at `start`, for which there are values."""
    for name in fields.keys() & values.keys():
        offset, size = fields[name]
        _store(data, start + offset, size, np.full(len(start), values[name], np.int64))
