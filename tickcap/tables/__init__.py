"""What researchers want from ticks, as pandas frames.

Every table is made in the same three steps. `sources` turns whatever holds the ticks into runs of
rows, each of one of the `days`. The table's own function, in `books`, `trading`, `options` or
`fields`, makes rows of each run. A `frames.Collector` keeps those that were asked for, and makes
the frame. `tc.quotes`, in `options`, is the shortest example.
"""

from tickcap.tables.books import depth, top_of_book
from tickcap.tables.fields import messages
from tickcap.tables.options import quotes
from tickcap.tables.trading import bars, trades

__all__ = ["bars", "depth", "messages", "quotes", "top_of_book", "trades"]
