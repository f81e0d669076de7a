"""Relays and shards as processes on loopback, judged by a book that is built from the file."""

import asyncio
import random
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import pytest

import tickcap as tc
from tickcap.live import relay as module
from tickcap.live.client import Client
from tickcap.live.fanout import Hub, Limits
from tickcap.live.protocol import parse_request
from tickcap.live.relay import Relay, follow
from tickcap.live.replay import Replay
from tickcap.live.server import Server

SYMBOLS = ["SIMA", "SIMB"]


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    """Twelve seconds of two stocks: the file, the books at the end, and the trades."""
    folder = tmp_path_factory.mktemp("relay")
    tc.simulate(0.2, seed=3).write(folder)
    book = tc.OrderBook()
    changes = book.apply(tc.normalise(folder / "truth.itch"))
    trades = changes[changes["kind"] == ord("T")]
    books, tapes = {}, {}
    for locate, symbol in enumerate(SYMBOLS, 1):
        books[symbol] = tuple(side[:, :2].tolist() for side in book.levels(locate))
        tapes[symbol] = trades["match"][trades["locate"] == locate].tolist()
    return folder / "truth.itch", books, tapes


@pytest.fixture
def serve():
    """Starts `tickcap serve`, and returns the process once it has its `url`."""
    with ExitStack() as stack:

        async def start(*arguments, port=0):
            line = [Path(sys.executable).with_name("tickcap"), "serve", "--port", str(port)]
            process = subprocess.Popen([*line, *arguments], stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            said = await asyncio.to_thread(process.stdout.readline)
            process.url, process.port = re.search(r"ws://127\.0\.0\.1:(\d+)", said).group(0, 1)
            return process

        yield start


class Screen:
    def __init__(self, url, symbols=SYMBOLS):
        self.client, self.news = Client(symbols), []
        self.done = asyncio.create_task(follow(url, self.client, self.news.extend))

    def said(self, symbol, kind, field):
        return [u.get(field) for u in self.news if (u["symbol"], u["type"]) == (symbol, kind)]

    def books(self):
        return {symbol: book.levels() for symbol, book in self.client.books.items()}


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def run(test):
    asyncio.run(asyncio.wait_for(test(), 180))


def test_the_writer_does_the_same_work_for_one_client_or_thirty_behind_a_relay(day, serve):
    file, books, tapes = day

    async def test():
        for count in (1, 30):
            server = Server()
            replay = Replay(tc.arbitrate(file), 50)
            server.offer(replay.symbols, replay.ts, replay.want)
            async with server.listen() as port:
                relay = await serve(f"--upstream=ws://127.0.0.1:{port}", f"--wait-for={count}")
                screens = [Screen(relay.url) for _ in range(count)]
                await server.subscribed(1)
                (reader,) = server.hub.readers.values()
                await server.replay(replay, patient=True)
                await asyncio.gather(*(screen.done for screen in screens))
            assert server.hub.frames == reader.n and server.hub.snapshots == len(SYMBOLS)
            encoded.append(server.hub.ring.head)
            for screen in screens:
                assert screen.client.live and screen.books() == books
                assert {s: screen.said(s, "trade", "match") for s in SYMBOLS} == tapes
                assert all(update["ts"] for update in screen.news if "seq" in update)
            assert relay.wait(30) == 0

    encoded = []
    run(test)
    assert encoded[0] == encoded[1]


@pytest.mark.slow
def test_a_killed_relays_clients_come_back_to_the_right_book(day, serve):
    file, books, _ = day

    async def test():
        origin = await serve(file, "--speed", "0.5")
        relay = await serve("--upstream", origin.url)
        screens = [Screen(relay.url) for _ in range(5)]
        await until(lambda: all(screen.said("SIMA", "trade", "match") for screen in screens))
        relay.kill()
        await until(lambda: not any(screen.client.live for screen in screens))
        relay = await serve("--upstream", origin.url, port=relay.port)
        await asyncio.gather(*(screen.done for screen in screens))
        for screen in screens:
            assert screen.client.live and screen.books() == books
            assert all(screen.said(symbol, "gap", "type") for symbol in SYMBOLS)
        assert (origin.wait(30), relay.wait(30)) == (0, 0)

    run(test)


@pytest.mark.slow
def test_a_dead_shard_degrades_only_its_own_symbols_until_it_returns(day, serve):
    file, books, tapes = day

    async def test():
        one, two = [await serve(file, "--speed=2", "--shard", part) for part in ("1/2", "2/2")]
        relay = await serve("--upstream", one.url, "--upstream", two.url)
        screen = Screen(relay.url, "*")
        await until(lambda: screen.said("SIMB", "trade", "match"))
        two.kill()
        await until(lambda: screen.client.books["SIMB"].state == "degraded")
        await serve(file, "--speed=0", "--shard=2/2", port=two.port)
        await screen.done
        assert screen.said("SIMA", "status", "state") == ["live"]
        assert {s: screen.said(s, "trade", "match") for s in SYMBOLS} == tapes
        assert screen.said("SIMB", "gap", "type") and not screen.said("SIMA", "gap", "type")
        assert screen.client.live and screen.books() == books

    run(test)


def test_a_relay_refuses_overlapping_upstreams_and_gives_up_on_silent_ones(monkeypatch):
    async def test():
        async with Server("AB").listen() as one, Server("BC").listen() as two:
            urls = [f"ws://127.0.0.1:{port}" for port in (one, two)]
            with pytest.raises(tc.TickcapError, match="serve 'B'"):
                await Relay(Server(), urls).start()
            monkeypatch.setattr(module, "ANSWER_S", 0.2)
        with pytest.raises(tc.TickcapError, match="no server answers"):
            await Relay(Server(), urls).start()

    run(test)


def test_a_follower_uses_no_proxy_and_stays_however_far_behind_it_reads(monkeypatch):
    monkeypatch.setattr(module, "ANSWER_S", 1.0)
    client, news = Client(["A"], conflate=False), []
    trade = {"type": "trade", "symbol": "A", "price": 1, "qty": 1}

    def slowly(updates):
        news.extend(updates)
        time.sleep(0.03)

    async def test():
        server = Server(["A"], Hub(Limits(frame_bytes=30_000)))
        async with server.listen() as port:
            following = follow(f"ws://127.0.0.1:{port}", client, slowly)
            done = asyncio.create_task(asyncio.to_thread(asyncio.run, following))
            await server.subscribed(1)
            await server.replay([(0, [trade] * 50_000)], patient=False)
            await done

    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # it does not listen, so it refuses whoever comes
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        run(test)
    assert [update["type"] for update in news] == ["snapshot"] + ["trade"] * 50_000


def test_a_follower_stays_with_a_quiet_server_and_leaves_one_that_answers_nothing(monkeypatch):
    monkeypatch.setattr(module, "ANSWER_S", 1.0)

    async def test():
        server = Server(["A"])
        server.publish([{"type": "status", "symbol": "A", "state": "live"}])
        async with server.listen() as port:
            screen = Screen(f"ws://127.0.0.1:{port}", ["A"])
            await server.subscribed(1)
            await asyncio.sleep(1.5)
            assert screen.said("A", "status", "state") == ["live"]
            next(iter(server.clients)).transport.pause_reading()
            await until(lambda: len(screen.said("A", "status", "state")) == 3)
            assert screen.said("A", "status", "state") == ["live", "degraded", "live"]
            screen.done.cancel()

    run(test)


class Wire:
    """A client's connection to a hub, with no socket."""

    full = False

    def __init__(self, hub, client, hear):
        self.client, self.hear = client, hear
        hear(client.dropped("degraded"))
        hub.subscribe(self, parse_request(client.request()), 0)
        hub.flush(0)

    def write(self, frame):
        self.hear(self.client.receive(frame))


@pytest.mark.parametrize("seed", range(6))
def test_each_trade_comes_once_whatever_restarts_and_another_days_all_come(seed):
    rng = random.Random(seed)
    days = [tc.simulate(0.03, seed + n, lines=[tc.Line.perfect()]) for n in (0, 100)]
    screen, news = Client(SYMBOLS, conflate=seed % 2 == 0, resume=seed % 3 > 0), []

    def new_relay():
        hub = Hub()
        Wire(hub, screen, news.extend)
        return hub, Client(SYMBOLS, conflate=False)

    relay, uplink = new_relay()
    for day in days:
        for steps in [*(rng.randrange(400) for _ in range(3)), None]:  # the last run ends its day
            if rng.random() < 0.4:
                relay, uplink = new_relay()
            shard = Hub()
            Wire(shard, uplink, lambda updates, relay=relay: relay.publish(updates, 0))
            for _, updates in islice(
                Replay(tc.arbitrate(rng.choice([day.truth, day.lines]))), steps
            ):
                shard.publish(updates, 0)
                shard.flush(0)
                relay.flush(0)
    changes = [tc.OrderBook().apply(tc.normalise(day.truth)) for day in days]
    truth = [row for c in changes for row in c[c["kind"] == ord("T")][["ts", "match"]].tolist()]
    assert [(u["ts"], u["match"]) for u in news if u["type"] == "trade"] == truth and truth
