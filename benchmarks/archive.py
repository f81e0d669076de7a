"""The archive's speeds, and the OPRA decoder's, each beside zlib's in the same run.

    python benchmarks/archive.py

The sizes are measured by `make study`.
"""

import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

import tickcap as tc
from tickcap import decoders


def timed(job: Callable[[], Any], output: Path, runs: int = 3) -> pd.Series:
    """The least seconds, by the wall and of the processors, of a job that makes `output`."""
    times = []
    for _ in range(runs):
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        wall, cpu = time.perf_counter(), time.process_time()
        job()
        times.append({"wall": time.perf_counter() - wall, "CPU": time.process_time() - cpu})
    return pd.DataFrame(times).min()


def through(codec: Callable[[], Any], method: str, files: list[Path], folder: Path) -> None:
    for file in files:
        stream = codec()
        with file.open("rb") as source, (folder / file.name).open("wb") as target:
            while chunk := source.read(1 << 18):
                target.write(getattr(stream, method)(chunk))
            target.write(stream.flush())


def speed(name: str, files: list[Path], folder: Path) -> dict[str, Any]:
    """From files to files. Packing includes its proof, and waits for the disk; zlib does not."""
    ours, theirs, out = folder / "ours", folder / "theirs", folder / "out"
    deflated = [theirs / file.name for file in files]
    pack = timed(lambda: tc.pack(files, ours / "a.tcap"), ours)
    deflate = timed(
        partial(through, partial(zlib.compressobj, 6), "compress", files, theirs), theirs, 1
    )
    unpack = timed(lambda: tc.unpack(ours / "a.tcap", out), out)
    inflate = timed(partial(through, zlib.decompressobj, "decompress", deflated, out), out)
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    row: dict[str, Any] = {"input": name, "MB": megabytes}
    for verb, job, peer in ("pack", pack, deflate), ("unpack", unpack, inflate):
        row[f"{verb} MB/s"] = megabytes / job["wall"]
        row |= {f"{verb}/zlib, {clock}": peer[clock] / job[clock] for clock in ("wall", "CPU")}
    return row


def decoding(lines: list[Path], folder: Path) -> None:
    """From the lines to rows with the best followed, beside inflating what `speed` left."""
    deflated, out = [folder / "theirs" / line.name for line in lines], folder / "out"
    inflate = timed(partial(through, zlib.decompressobj, "decompress", deflated, out), out, 2)
    decode = timed(lambda: sum(1 for _ in decoders.batches(tc.arbitrate(lines))), out, 2)
    print(
        f"Decoding OPRA takes {decode['CPU']:.2f} s of CPU, and inflating {inflate['CPU']:.2f} s."
    )


def speeds() -> Iterator[dict[str, Any]]:
    """A million messages of stocks each time, and then ten million option quotes."""
    for instruments, format in (2, "rec"), (2, "pcap"), (5000, "rec"):
        with TemporaryDirectory() as name:
            rate = 431 if instruments == 2 else 10_000
            session = tc.simulate(10**6 / 60 / rate, instruments=instruments, rate=rate)
            *lines, truth = session.write(name, format)
            yield speed(f"Two .{format}, {instruments:,} instruments", lines, Path(name))
            if format == "rec":
                yield speed(f"BinaryFILE, {instruments:,} instruments", [truth], Path(name))
    with TemporaryDirectory() as name:
        *lines, truth = tc.simulate(0.3, feed="options", rate=556_000).write(name)
        truth.unlink()
        yield speed("Two .pcap of OPRA", lines, Path(name))
        decoding(lines, Path(name))


if __name__ == "__main__":
    print(pd.DataFrame(speeds()).round(2).to_string(index=False))
