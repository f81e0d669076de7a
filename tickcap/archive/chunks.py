"""The coder's columns as bytes. pcodec does the work, a *chunk* of values at a time.

Each chunk opens with a table of its odds, which in a small block is a real cost. Two things cut it:
a family's columns may share a chunk, and wide numbers may be *rounded*, so that the table is of
their sizes and their low bits, which are noise, are stored as they are.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pcodec import ChunkConfig, DeltaSpec, ModeSpec, PagingSpec, wrapped

from tickcap.archive.coder import FAMILIES, bits
from tickcap.support.jit import get_word, index, kernel, put_word

FEW = 1 << 13  # values in some columns, below which one table for all of them may be cheaper
SMALL = 1 << 19  # values in a block, below which there is time to try more ways
ROUNDED = 8  # added to a chunk's type
_TYPES = ("u8", "i8", "u16", "i16", "u32", "i32", "i64")  # narrow ones make pcodec's tables smaller
_DTYPES = [np.dtype(f"{name[0]}{int(name[1:]) // 8}") for name in _TYPES]
_RANGES = [(np.iinfo(dtype).min, np.iinfo(dtype).max) for dtype in _DTYPES]
_DENSE = {"series", "participant", "change", "size", "best", "kind", "packet"}  # no common factor


class Chunk(NamedTuple):
    """Some values under pcodec, or one value repeated."""

    size: int
    detail: int  # the index of their type; or, if there are no bytes, the value
    packed: bytes


@kernel
def _round(values: np.ndarray, noise: np.ndarray) -> int:
    """Leave of each value its sign, length and first three bits. Returns the bytes of `noise`."""
    at = 0
    for i in range(len(values)):
        size = abs(values[i])
        low = max(bits(size) - 3, 0)
        rest = index(size & (1 << low) - 1) << index(at & 7)
        put_word(noise, at >> 3, get_word(noise, at >> 3) | rest)
        values[i], at = np.sign(values[i]) * (4 * low + (size >> low)), at + low
    return (at + 7) >> 3


@kernel
def _restore(values: np.ndarray, noise: np.ndarray) -> None:
    at = 0
    for i in range(len(values)):
        size = abs(values[i])
        low = min(max(size // 4 - 1, 0), 56)
        word = get_word(noise, min(at >> 3, len(noise) - 8)) >> index(at & 7)
        size = (size - 4 * low) << low | np.int64(word) & (1 << low) - 1
        values[i], at = np.sign(values[i]) * size, at + low


def _chunk(values: np.ndarray, topic: str, small: bool) -> Chunk:
    low, high = int(values.min()), int(values.max())
    if low == high:
        return Chunk(len(values), low, b"")
    kind = next(i for i, (least, most) in enumerate(_RANGES) if least <= low and high <= most)
    config = ChunkConfig(
        10 if small else 8,  # more bins, where they take little time
        mode_spec=ModeSpec.classic() if topic in _DENSE else ModeSpec.auto(),
        delta_spec=DeltaSpec.auto() if topic == "arrival" else DeltaSpec.no_op(),  # delays drift
        paging_spec=PagingSpec.exact_page_sizes([len(values)]),
        enable_8_bit=True,
    )
    coder = wrapped.FileCompressor().chunk_compressor(values.astype(_DTYPES[kind]), config)
    chunk = Chunk(len(values), kind, coder.write_meta() + coder.write_page(0))
    # A table costs little in a long chunk, one byte has no noise, and the low bits must fit a word.
    if small and len(values) < 1 << 15 and 1 << 8 <= max(high, -low) < 1 << 58:
        sizes, noise = values.copy(), np.zeros(8 * len(values) + 8, np.uint8)
        noise = noise[: _round(sizes, noise)]
        _, kind, packed = _chunk(sizes, topic, small)
        if packed and len(packed) + len(noise) < len(chunk.packed):
            return Chunk(len(values), ROUNDED + kind, packed + noise.tobytes())
    return chunk


def _cheapest(values: np.ndarray, edges: list[int], topic: str, small: bool) -> list[Chunk]:
    """A family's columns, between `edges`, as chunks. Short ones share where that pays.

    It tries runs of up to three columns, and the whole family. A chunk's entry costs four bytes.
    """
    best: list[list[Chunk]] = [[]]  # for the first so many columns
    for stop in range(1, len(edges)):
        starts = {stop - 1, max(stop - 2, 0), max(stop - 3, 0)} if small else {stop - 1}
        starts |= {0} if stop == len(edges) - 1 else set()
        ways = (
            [*best[start], _chunk(values[edges[start] : edges[stop]], topic, small)]
            for start in sorted(starts)
            if start == stop - 1 or edges[stop] - edges[start] < FEW
        )
        best.append(min(ways, key=lambda way: sum(4 + len(chunk.packed) for chunk in way)))
    return best[-1]


def compress(values: np.ndarray, counts: np.ndarray) -> Iterator[tuple[str, Chunk]]:
    """Columns that lie end to end, as chunks, each with its topic."""
    edges, small = [0, *np.cumsum(counts).tolist()], len(values) < SMALL
    for topic, family in FAMILIES:
        used = sorted(set(edges[family.start : family.stop + 1]))
        yield from ((topic, chunk) for chunk in _cheapest(values, used, topic, small))


def header() -> bytes:
    """What goes before the chunks: pcodec's own version."""
    return wrapped.FileCompressor().write_header()


def decompress(body: memoryview, directory: np.ndarray) -> np.ndarray:
    """The columns end to end, and one spare value. `directory` has sizes, details and lengths."""
    reader, at = wrapped.FileDecompressor.new(bytes(body[:16]))
    values, filled = np.empty(directory[0].sum() + 1, np.int64), 0
    for count, detail, length in directory.T.tolist():
        column = values[filled : filled + count]
        if length:
            packed, narrow = bytes(body[at : at + length]), np.zeros(count, _DTYPES[detail & 7])
            chunk, meta = reader.chunk_decompressor(packed, _TYPES[detail & 7])
            page = chunk.read_page_into(packed[meta:], count, narrow)[1]
            column[:] = narrow
            if detail & ROUNDED:
                _restore(column, np.frombuffer(packed[meta + page :] + bytes(8), np.uint8))
        else:
            column[:] = detail
        filled, at = filled + count, at + length
    return values
