"""Running each layout and codec on a sample, there and back.

Nothing is reported that did not decode back to its input. Times are CPU time, summed over threads.
"""

import time
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tickcap import archive
from tickcap.decoders import DECODERS
from tickcap.errors import TickcapError
from tickcap.measurement import TITLES, Row, Sizes, codecs
from tickcap.measurement.layouts import LAYOUTS
from tickcap.measurement.sampling import STRETCHES, UNDECODED, Part, Rows, Sample
from tickcap.storage import parquet
from tickcap.wire.capture import Capture
from tickcap.wire.framing import Framing
from tickcap.wire.records import RECORD

SLOW_FROM = {"zlib": 8, "zstd": 13, "lz4hc": 10}  # from these levels, a few MB a second
# The share of the sample that a codec gets: when all the usual layouts are measured, so that the
# sweep takes a few seconds, and when the user has named it. 2 is all, however the sample came out.
SHARES = {"fast": (1 / 8, 2), "middling": (1 / 16, 2), "slow": (1 / 60, 1 / 10)}
WARM_UP_BYTES = 1 << 16  # packed before the clock starts, so that compiling is not timed


class _Trial(NamedTuple):
    bytes: float  # that the whole would take
    messages: float  # that the codec ran on
    write_s: float
    read_s: float


def parse(key: str) -> tuple[str, str]:
    """The layout and the codec in a key."""
    layout = next((name for name in TITLES if f"{key}_".startswith(f"{name}_")), "")
    codec = key[len(layout) + 1 :]
    if not layout:
        raise TickcapError(f"no layout is called {key!r}: begin with one of {', '.join(TITLES)}")
    if codec == "packed" and layout not in ("raw_all", "records"):
        raise TickcapError(f"there is no {key}: choose raw_all_packed or records_packed")
    if layout == "parquet" and not codec.startswith("zstd"):
        raise TickcapError(f"there is no {key}: Parquet takes a level of zstd, as parquet_zstd1")
    if codec not in ("", "packed"):
        codecs.codec(codec, _columns(layout, RECORD))
    return layout, codec


class Trials:
    """The trials of one part of a sample. `named` says that the user chose the layouts."""

    def __init__(self, sample: Sample, part: Part, named: bool = True) -> None:
        self.sample, self.part, self.named = sample, part, named
        self.raw = {"raw": part.first, "raw_all": part.every}
        self._packets = lru_cache(1)(self._read_packets)  # one raw layout's sample at a time

    def why_not(self, key: str) -> str:
        """Why this part cannot be kept in that way, or ""."""
        decoder = self.part.decoder
        if key.startswith("raw") or (decoder and key != "records_packed"):
            return ""
        if decoder:
            return "" if decoder.row == RECORD else f"{decoder.name} is packed only as raw_all"
        if {rows.decoder for rows in self.part.rows} - {UNDECODED}:
            return "the streams are of different feeds, so see each stream's own sizes"
        return f"tickcap decodes only {' and '.join(each.name for each in DECODERS)}"

    def sizes(self, keys: Iterable[str]) -> Sizes:
        rows = {key: self.row(*parse(key)) for key in keys if not self.why_not(key)}
        return Sizes(self.part.messages, self.part.unit, self.total("raw_all"), rows)

    def total(self, layout: str) -> float:
        """The bytes of the whole, before any codec or layout."""
        if layout in self.raw:
            return self.sample.traffic.total(self.raw[layout])
        return self.part.messages * self.events.itemsize

    @cached_property
    def events(self) -> np.ndarray:
        return np.concatenate([some for rows in self.part.rows for some in rows.in_time])

    def _read_packets(self, layout: str) -> tuple[list[Capture], np.ndarray]:
        files = self.sample.traffic.files(self.raw[layout])
        return files, np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)

    def row(self, layout: str, codec: str) -> Row:
        messages, total = self.part.messages, self.total(layout)
        if not codec:
            columns = None if layout in self.raw else _columns(layout, self.events.dtype)
            size = columns.itemsize if columns else total / messages
            return Row(layout, codec, size, total / messages / size)
        if layout == "parquet":
            trials = [_store(rows, codecs.parse(codec)[1]) for rows in self.part.rows]
        else:
            trials = [self._compress(layout, codec, total)]
        size, count, write_s, read_s = np.sum(trials, axis=0).tolist()
        pa.default_memory_pool().release_unused()  # lest the next trial's memory add to this one's
        speeds = count / write_s, count / read_s
        return Row(layout, codec, size / messages, total / size, min(count / messages, 1), *speeds)

    def _compress(self, layout: str, codec: str, total: float) -> _Trial:
        files, data = self._packets(layout) if layout in self.raw else ([], self.events)
        if codec != "packed":
            messages = data.nbytes / total * self.part.messages
            share = SHARES[_speed(codec)][self.named]
            data = _stretches(data, share * self.sample.size / messages)
        if files and codec == "packed":
            write, read = _archive_pair(files, self.sample.feed.framing)
        else:
            write, read = _pair(layout, codec, data.dtype)
        blob, write_s = _timed(write, data)
        back, read_s = _timed(read, blob)
        if not np.array_equal(np.frombuffer(back, np.uint8), data.view(np.uint8)):
            raise TickcapError(f"{layout}_{codec} did not decode back to its input")
        share = data.nbytes / total
        return _Trial(len(blob) / share, share * self.part.messages, write_s, read_s)


def _speed(codec: str) -> str:
    family, level = codecs.parse(codec)
    if family in ("lz4", "pcodec") or (family == "zstd" and level <= 3):
        return "fast"
    return "slow" if level >= SLOW_FROM[family] else "middling"


def _stretches(items: np.ndarray, share: float) -> np.ndarray:
    """A share of an array, as evenly spaced stretches."""
    parts = np.array_split(items, STRETCHES)
    return items if share >= 1 else np.concatenate([p[: int(share * len(p)) + 1] for p in parts])


def _columns(layout: str, row: np.dtype) -> np.dtype | None:
    columns = LAYOUTS[layout].columns if layout in LAYOUTS else None
    return columns(row) if columns else None


def _archive_pair(files: list[Capture], framing: Framing | None) -> tuple[Any, Any]:
    """The archive takes the sample as files, since each has its own header."""
    start = Capture.of(files[0].name, files[0].read_bytes()[:WARM_UP_BYTES])
    archive.unpack_bytes(archive.pack_bytes(start, framing=framing))
    write = partial(archive.pack_bytes, files, framing=framing)
    return lambda _: write(), lambda blob: b"".join(archive.unpack_bytes(blob).values())


def _pair(layout: str, codec: str, row: np.dtype) -> tuple[Any, Any]:
    """The functions that write and read one way of keeping a sample."""
    if codec == "packed":
        archive.unpack_records(archive.pack_records(np.zeros(WARM_UP_BYTES // row.itemsize, row)))
        return archive.pack_records, archive.unpack_records
    compress, decompress = codecs.codec(codec, _columns(layout, row))
    if layout not in LAYOUTS:
        return compress, decompress
    encode, decode, _ = LAYOUTS[layout]
    return lambda events: compress(encode(events)), lambda blob: decode(decompress(blob), row)


def _store(stream: Rows, level: int) -> _Trial:
    """Each partition pays for a file of one row. The sample says what each further row adds."""
    decoder, rows = stream.decoder, np.concatenate(stream.in_store)

    def read(files: list[bytes]) -> np.ndarray:
        tables = [pq.ParquetFile(pa.BufferReader(file)).read(use_threads=False) for file in files]
        return parquet.from_arrow(pa.concat_tables(tables), decoder=decoder)

    write = partial(parquet.files, decoder, level=level, stream=stream.name)
    read(one_row := write(rows[:1]))  # which also loads their code
    files, write_s = _timed(write, rows)
    back, read_s = _timed(read, files)
    ours, theirs = (np.lexsort((each["ts"], each["recv"], each["seq"])) for each in (rows, back))
    for name in set(decoder.row.names or ()) - {decoder.partition}:  # a folder's name holds that
        if not np.array_equal(rows[name][ours], back[name][theirs]):
            raise TickcapError(f"parquet_zstd{level} did not decode back to its input")
    fixed, partitions = len(one_row[0]), len(stream.partitions)
    each = (sum(map(len, files)) - fixed * len(files)) / max(len(rows) - len(files), 1)
    size = fixed * partitions + each * (stream.partitions.total() - partitions)
    return _Trial(size, len(rows), write_s, read_s)


def _timed(function: Callable[[Any], Any], argument: Any) -> tuple[Any, float]:
    """The result and its CPU seconds. A call too quick to time well gets the best of three."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 0.01:
        start = time.process_time()
        result = function(argument)
        times.append(time.process_time() - start)
    return result, max(min(times), 1e-6)
