"""What a store holds on one date, and how files enter it.

A date has a log of numbered commits. A job writes its files in a staging folder, and then creates
the next commit, which lists them. Creating is exclusive, so of two jobs one wins and the other
looks again. Only then do the files move to `events/`. Any job can finish that move for one that
died, so there is no lock to go stale, and no file under `events/` is ever partial or replaced.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq

from tickcap import opra
from tickcap.decoders import DECODERS
from tickcap.errors import TickcapError
from tickcap.feed.decoder import Decoder
from tickcap.storage import parquet
from tickcap.storage.pieces import File, Piece, directory, epochs
from tickcap.storage.place import Json, Place

# What a store keeps, and the format that a new one is given. Releases that know only format 2
# would take the dropped quotes for none, so a store of the best has a number that they refuse.
FORMATS = {"all": 2, "best": 3}
_VOID = {"staging": "_staging.void.", "streams": []}  # the commit of a job that died making it


def digest(value: Any) -> str:
    """A short name for any text, which is safe in a path."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def _damaged(path: str, how: str) -> TickcapError:
    return TickcapError(f"{path} {how}: restore it from a copy, or store its captures afresh")


class Store(Place):
    """A store keeps the format and the feed that it began with, so all its files are alike.

    A writer says what it means to `keep`. A reader finds that out.
    """

    def __init__(self, folder: str | Path, options: Json | None = None, keep: str | None = None):
        super().__init__(folder, options)
        if keep not in (None, *FORMATS):
            raise TickcapError(f"keep must be {' or '.join(FORMATS)}, not {keep!r}")
        self.wanted, self.format, self.decoder = keep, FORMATS[keep or "all"], DECODERS[0]
        dates = self.dates()  # first, since another job may be beginning the store
        self.begun = self._adopt(self.get("meta/store.json"))
        if dates and not self.begun:
            raise _damaged(f"{self.root}/meta/store.json", "is missing or empty")

    @property
    def keep(self) -> str:
        return "best" if self.format == FORMATS["best"] else "all"

    def _adopt(self, header: Json) -> bool:
        if header:
            named = {decoder.name: decoder for decoder in DECODERS}
            self.format, feed = header.get("format", 0), header.get("feed", DECODERS[0].name)
            if self.format not in (1, *FORMATS.values()) or str(feed) not in named:
                raise TickcapError(f"{self.root} is {header}: it needs a later tickcap")
            self.decoder = named[feed]
            if self.wanted not in (None, self.keep):
                advice = f"give --keep {self.keep}, or another folder"
                raise TickcapError(f"{self.root} keeps {self.keep}, not {self.wanted}: {advice}")
        return bool(header)

    def expect(self, decoder: Decoder) -> None:
        """Refuse a second feed, whose files would have other columns."""
        if self.begun and decoder is not self.decoder:
            raise TickcapError(
                f"{self.root} holds {self.decoder.name}: give {decoder.name} a store of its own"
            )
        if self.keep == "best" and decoder is not opra.DECODER:
            raise TickcapError(f"--keep best is for OPRA: a book of {decoder.name} needs every row")
        self.decoder = decoder

    def begin(self) -> None:
        if not self.begun:
            ours, header = self.decoder, {"format": self.format, "feed": self.decoder.name}
            self.begun = self._adopt(self.create("meta/store.json", header, void=header))
            self.expect(ours)

    def dates(self) -> list[str]:
        """Those of the log and of the events, so that a date which has lost either is noticed."""
        names = {*self.names("meta/provenance"), *self.names("events")}
        return sorted(name[5:] for name in names if re.fullmatch(r"date=\d{4}-\d\d-\d\d", name))

    def folder(self, key: int | str) -> str:
        """A partition's folder, as Hive spells it. Messages of no root go under a dash."""
        return f"{self.decoder.partition}={quote(str(key), safe='') or '-'}"


def _sound(commit: Json, number: int) -> bool:
    """Whether a commit is as it was written. One from before checksums must at least be legible."""
    record = {key: value for key, value in commit.items() if key != "checksum"}
    if "checksum" in commit:
        return bool(commit["checksum"] == digest([number, record]))
    with suppress(LookupError, TypeError, ValueError):
        epochs([Piece.of(entry) for entry in commit["streams"]])
        return bool(re.fullmatch(r"_staging\.[^/]+\.\w*", commit["staging"]))  # it gets deleted
    return False


class DayLog:
    """One date's log, as it stood when it was last read."""

    def __init__(self, store: Store, date: str) -> None:
        self.store, self.date = store, date
        self.events, self.log = f"events/date={date}", f"meta/provenance/date={date}"
        self.commits: list[Json] = []
        self.update()

    def update(self) -> bool:
        """Read the commits that have been made since. Returns whether there were any."""
        count = len(self.commits)
        if not self._catch_up():
            present = len(self.store.files(self.events))
            if not self._catch_up() and present > sum(len(piece.files) for piece in self.pieces()):
                events = f"{self.store.root}/{self.events}"
                raise _damaged(events, "has files that its log does not list")
        return len(self.commits) > count

    def _catch_up(self) -> bool:
        """Returns whether the log ends in a whole commit, and is neither absent nor being made."""
        # A log that has lost its end looks whole, so the last job notes how long it was.
        made = self.store.get(f"{self.log}/length").get("commits", 0)
        names = [name for name in self.store.names(self.log) if re.fullmatch(r"\d{6}\.json", name)]
        last = max(int(names[-1][:6]) if names else 0, made := made if type(made) is int else 0)
        for number in range(len(self.commits) + 1, last + 1):
            commit = self.store.get(path := f"{self.log}/{number:06}.json")
            if commit or number < last or number == made:
                if not _sound(commit, number):
                    raise _damaged(f"{self.store.root}/{path}", "is missing or damaged")
                self.commits.append(commit)
        return 0 < last == len(self.commits)

    def published(self) -> "DayLog":
        """The day without a last commit whose files have not all arrived."""
        if self.commits and self.store.files(self.commits[-1]["staging"]):
            self.commits.pop()
        return self

    def pieces(self) -> list[Piece]:
        """What each commit brought of each stream."""
        return [Piece.of(entry) for commit in self.commits for entry in commit["streams"]]

    def read(
        self, file: File, where: parquet.Where, columns: list[str] | None
    ) -> Iterator[pa.Table]:
        """The row groups of a file that may match."""
        path = f"{self.store.root}/{self.events}/{self.store.folder(file.key)}/{file.name}"
        try:
            with self.store.refusals(), self.store.fs.open(path, cache_type="none") as source:
                checked = pq.ParquetFile(source, page_checksum_verification=True)
                yield from parquet.row_groups(checked, where, columns)
        except (OSError, pa.ArrowException) as error:
            cause = f"is in the store's log, but missing or damaged ({str(error).strip()})"
            raise TickcapError(f"{path} {cause}") from None

    def commit(self, record: Json) -> bool:
        """Make the record's staged files part of the store. False if another job was first."""
        self.store.begin()
        number = len(self.commits) + 1
        record = record | {"checksum": digest([number, record])}
        path = f"{self.log}/{number:06}.json"
        return bool(self.store.create(path, record, _VOID)["staging"] == record["staging"])

    def finish(self) -> "DayLog":
        """Catch up with the log, and publish its last commit, whoever made it."""
        self.update()
        while self.commits:
            staging = self.commits[-1]["staging"]
            self.store.move(staging, self.events)
            for name in self.store.names(""):  # jobs that set out to store the same, dead or alive
                if name.startswith(staging.rpartition(".")[0]):
                    self.store.discard(name)
            self._summarise(self.pieces())
            self.store.put(f"{self.log}/length", b'{"commits": %d}' % len(self.commits))
            if not self.update():
                break
        return self

    def _summarise(self, pieces: list[Piece]) -> None:
        """Repeat what the log says as small tables, for readers that know nothing of it."""

        def put(name: str, rows: list[Any], fields: list[tuple[str, pa.DataType]]) -> None:
            path = f"meta/{name}/date={self.date}/{name}.parquet"
            self.store.put(path, parquet.small_file(rows, fields))

        found = epochs(pieces)
        span = [("stream", pa.string()), ("first", pa.uint64()), ("last", pa.uint64())]
        epoch, times = ("epoch", pa.int32()), [("after", parquet.TIME), ("before", parquet.TIME)]
        gaps = [(e.stream, *gap, e.number, *e.around(gap)) for e in found for gap in e.gaps]
        put("gaps", gaps, span if self.store.format == 1 else [*span, epoch, *times])
        streams = [(e.stream, e.first, e.last, e.number, not e.opens) for e in found]
        put("streams", streams, [*span, epoch, ("mid_stream", pa.bool_())])
        if self.store.decoder.directory:
            symbols = sorted(directory(pieces).items())
            put("symbols", symbols, [("locate", pa.uint16()), ("symbol", pa.string())])
