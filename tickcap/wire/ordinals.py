"""The numbers of a BinaryFILE's messages, when it is not the whole of the original.

A BinaryFILE holds no numbers: a message's is its place in the file. So a stretch cut from one, or
one that has lost a block, comes with *jumps*, which say what number the record at some offset has.
On disk they lie beside it, in a small JSON file, and the BinaryFILE stays one that any tool reads.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from tickcap.errors import DamageError, TickcapError
from tickcap.wire.packets import Packets

Jumps = dict[int, int]  # a record's number, by its offset
UNKNOWN = 0  # the number after a loss of unknown length
SUFFIX = ".numbers"


def original(name: str) -> str:
    """The name that a salvaged file had, so that it and the good copy are one stream."""
    return re.sub(r"\.partial(?=(\.[^.]+)?$)", "", name)


def spelt(jumps: Jumps, size: int) -> str:
    """What goes beside a BinaryFILE of `size` bytes."""
    return json.dumps({"bytes": size, "jumps": list(jumps.items())}) + "\n"


def beside(path: Path) -> Jumps:
    """The jumps of the file at `path`. Most have none."""
    note = path.with_name(path.name + SUFFIX)
    if not os.path.isfile(note):  # which, unlike Path's, allows a name too long to exist
        return {}
    with suppress(ValueError, TypeError, KeyError, OverflowError):
        found = json.loads(note.read_bytes())
        jumps = dict(np.array(found["jumps"], np.uint64).tolist())
        if found["bytes"] == path.stat().st_size:
            return jumps
    raise TickcapError(f"{note} does not give the numbers of {path.name}: unpack both again")


def numbered(name: str, batches: Iterator[Packets], jumps: Jumps) -> Iterator[Packets]:
    """A BinaryFILE's batches, each with its `number`, and divided wherever the numbers jump."""
    number = 1
    for packets in batches:  # an archive's member learns its jumps only as it is read
        if not jumps and original(name) != name:
            cause = f"cannot be numbered without {name}{SUFFIX}"
            raise TickcapError(f"{name} was salvaged, and {cause}: unpack it again")
        if not (jumps and len(packets.start)):
            yield packets._replace(number=number)
            number += len(packets.start)
            continue
        heads = packets.offset + packets.records()[0]
        firsts = np.flatnonzero(np.isin(heads, list(jumps))).tolist()
        for first, stop in pairwise(sorted({0, *firsts, len(heads)})):
            number = jumps.get(offset := int(heads[first]), number)
            if number == UNKNOWN:
                cause = "an archive of format 1 does not say how many messages were lost here"
                raise DamageError(name, offset, f"{cause}, so the rest cannot be numbered")
            start, size, recv, flow = (column[first:stop] for column in packets[1:5])
            yield packets._replace(start=start, size=size, recv=recv, flow=flow, number=number)
            number += stop - first
