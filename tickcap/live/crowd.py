"""A hub and its clients in virtual time, for the chapters and the tests.

A `Station` is a simulated server, and a `Viewer` a simulated client's machine. The hub and the
clients inside them are the real ones. What is simulated is the connection between them, which
carries so many bytes a second, and the time that the server's work takes. The server has one
thread. It takes requests in the order that they came, and reads the feed between any two.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from tickcap.live.client import Client
from tickcap.live.drill import MS, Drill
from tickcap.live.fanout import Hub
from tickcap.live.protocol import Update, parse_request

TRAVEL_NS = MS // 10  # between a client and its server, each way: they share a data centre


@dataclass(frozen=True)
class Costs:
    """How long work keeps the server's one thread from everything else, intake included."""

    request_ns: int = 0
    snapshot_ns: int = 0


class Station:
    """Runs a hub. It publishes the handler's updates or, as a relay, what it is given."""

    def __init__(
        self, drill: Drill, hub: Hub | None = None, costs: Costs | None = None, relay: bool = False
    ) -> None:
        self.drill, self.hub, self.costs = drill, hub or Hub(run="drill"), costs or Costs()
        self.busy_ns = 0  # until when it works
        self.hub.set_timer = lambda due_ns: drill.at(max(due_ns, self.busy_ns), self._flush)
        self._requests: deque[tuple[Connection, str]] = deque()
        self._built = self.hub.snapshots  # those that it has spent its time on
        if not relay:
            drill.listeners.append(self.publish)

    def publish(self, updates: list[Update], now_ns: int) -> None:
        self.hub.publish(updates, now_ns)
        self._wait_for_room()

    def request(self, link: "Connection", text: str) -> None:
        self._requests.append((link, text))
        if len(self._requests) == 1:
            self.drill.at(self.busy_ns, self._answer)

    def work(self, time_ns: int = 0) -> int:
        """Spend this time, and that of any snapshots just built. Returns when that is done."""
        time_ns += (self.hub.snapshots - self._built) * self.costs.snapshot_ns
        self._built, self.busy_ns = self.hub.snapshots, max(self.busy_ns, self.drill.now_ns)
        if time_ns:
            self.busy_ns += time_ns
            self.drill.stall(self.busy_ns)
        return self.busy_ns

    def _answer(self) -> None:
        link, text = self._requests.popleft()
        self.work(self.costs.request_ns)
        if subscription := parse_request(text):
            self.hub.subscribe(link, subscription, self.drill.now_ns)
        if link.viewer.link is not link:  # its hanging up comes after its request
            self.hub.leave(link)
        if self._requests:
            self.drill.at(self.busy_ns + 1, self._answer)

    def _flush(self) -> None:
        self.hub.flush(self.drill.now_ns)
        self._wait_for_room()

    def _wait_for_room(self) -> None:
        if self.hub.blocked:
            self.drill.stall(self.drill.now_ns + self.hub.limits.flush_ns + 1)


class Connection:
    """One viewer's link. What is in flight when it is cut is lost."""

    def __init__(self, viewer: "Viewer") -> None:
        self.viewer, self.drill = viewer, viewer.drill
        self.unread = self.free_ns = 0  # bytes on their way; when the last of them will be read
        self.answered_ns = float("inf")  # when the first byte arrives

    @property
    def full(self) -> bool:
        return self.unread >= self.viewer.buffer_bytes

    def write(self, data: bytes | str) -> None:
        """Send a frame or, as text, the reason for hanging up."""
        viewer, self.unread = self.viewer, self.unread + len(data)
        sent_ns = viewer.station.work() + TRAVEL_NS
        self.answered_ns = min(self.answered_ns, sent_ns)
        self.free_ns = max(sent_ns, self.free_ns) + int(len(data) * 1e9 / viewer.bytes_per_s)
        self.drill.at(self.free_ns, partial(self._read, data))

    hang_up = write

    def _read(self, data: bytes | str) -> None:
        viewer = self.viewer
        if viewer.link is not self:
            return
        if self.drill.now_ns < viewer.frozen_ns:
            self.drill.at(viewer.frozen_ns, partial(self._read, data))
        elif isinstance(data, str):
            viewer.drop(data)
        else:
            self.unread -= len(data)
            viewer.failures = 0
            viewer.tell(viewer.client.receive(data))


class Viewer:
    """A client at the far end of a connection. `retry(attempt)` is its wait before each return.

    It gives up on a connection that has sent nothing after `timeout_ns`. Each of its `listeners`
    is called with the client's news and the time.
    """

    def __init__(
        self,
        station: Station,
        client: Client | Iterable[str],
        bytes_per_s: float = 1e9,
        retry: Callable[[int], int] | None = None,
        timeout_ns: int | None = None,
        buffer_bytes: int = 16_000,
    ) -> None:
        self.station, self.drill = station, station.drill
        self.client = client if isinstance(client, Client) else Client(client)
        self.bytes_per_s, self.buffer_bytes = bytes_per_s, buffer_bytes
        self.retry, self.timeout_ns = retry, timeout_ns
        self.listeners: list[Callable[[list[Update], int], object]] = []
        self.reasons: list[tuple[int, str]] = []  # when and why each connection ended
        self.link: Connection | None = None
        self.frozen_ns = self.failures = 0  # it reads nothing before `frozen_ns`
        self.connect()

    def connect(self) -> None:
        self.link = link = Connection(self)
        request = partial(self.station.request, link, self.client.request())
        self.drill.at(self.drill.now_ns + TRAVEL_NS, request)
        if self.timeout_ns:
            self.drill.at(self.drill.now_ns + self.timeout_ns, partial(self._give_up, link))

    def drop(self, reason: str = "network", down_ns: int = 0) -> None:
        """End the connection, and make no new one for `down_ns`."""
        if self.link:
            now_ns, link, self.link = self.drill.now_ns, self.link, None
            self.drill.at(now_ns + TRAVEL_NS, partial(self.station.hub.leave, link))
            self.reasons.append((now_ns, reason))
            self.tell(self.client.dropped())
            if self.retry:
                self.drill.at(now_ns + down_ns + self.retry(self.failures), self.connect)
                self.failures += 1

    def _give_up(self, link: Connection) -> None:
        if self.link is link and link.answered_ns > self.drill.now_ns:
            self.drop("timeout")

    def tell(self, news: list[Update]) -> None:
        for listener in self.listeners:
            listener(news, self.drill.now_ns)
