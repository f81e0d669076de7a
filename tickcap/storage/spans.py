"""Which parts of a feed carry on from one another, and so share a book and a day's trades.

A stream's messages reach us in parts: a batch at a time from captures, and a date and a numbering
at a time from a store. Most parts simply follow the one before. The others are a line that trades
through midnight, and an order feed whose session changes its name. Captures and stores both ask
here, so they agree.
"""

from collections.abc import Collection
from typing import NamedTuple

from tickcap.wire.dates import HOUR_NS
from tickcap.wire.framing import named

NIGHT_NS = 16 * HOUR_NS  # OPRA's night runs from 19:45 to 11:35, so a longer silence parts two days
_OPRA = named("OPRA")


class Span(NamedTuple):
    """Where some messages of one stream, date and numbering begin and end."""

    stream: str
    date: str
    epoch: int
    first: int  # sequence numbers
    last: int
    first_ns: int  # the exchange's times, since 1970
    last_ns: int
    opens: bool  # the numbering is known to begin here
    renames: bool  # it is of an order feed on a wire, whose session may take a new name
    addresses: Collection[str] = ()  # of its lines, if the capture has them

    def continues(self, earlier: "Span") -> bool:
        silence_ns = self.first_ns - earlier.last_ns
        if self.stream != earlier.stream and not self._channels() & earlier._channels():
            ours, theirs = set(self.addresses), set(earlier.addresses)
            elsewhere = ours and theirs and not ours & theirs
            renamed = self.renames and earlier.renames and not elsewhere
            return renamed and self.date == earlier.date and silence_ns >= 0
        return self.date == earlier.date or (self.first > earlier.last and silence_ns < NIGHT_NS)

    def _channels(self) -> set[int | None]:
        """A stream is named after the first line stored, which may be another on the next date."""
        return set(map(_OPRA.channel, self.addresses)) - {None}

    def shares_numbers(self, earlier: "Span | None") -> bool:
        """Whether the numbering of the span that this one continues runs on."""
        if earlier is None or self.opens:
            return False
        restarted = (self.stream, self.date) == earlier[:2] and self.epoch != earlier.epoch
        return self.first > earlier.last and not restarted

    def lacks_start(self, earlier: "Span | None") -> bool:
        """Whether messages are missing just before the first."""
        runs_on = earlier and self.shares_numbers(earlier) and self.first == earlier.last + 1
        return not (self.opens or runs_on)


class Chains:
    """Sorts spans, as they come in order of time, into chains that each continue the one before."""

    def __init__(self) -> None:
        self.ends: list[Span] = []  # each chain's latest

    def add(self, span: Span) -> tuple[int, Span | None]:
        """The number of a span's chain, and the span before it there."""
        found = [n for n, end in enumerate(self.ends) if span.continues(end)]
        if not found:
            self.ends.append(span)
            return len(self.ends) - 1, None
        chain = max(found, key=lambda n: (self.ends[n].stream == span.stream, n))
        earlier, self.ends[chain] = self.ends[chain], span
        return chain, earlier
