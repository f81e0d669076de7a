"""The archive's model: what goes in comes back, and in how few bytes."""

import gzip
import hashlib
import itertools
import random
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zstandard
from test_pcap import V6, block, ethernet, interface, ipv4, ipv6, packet, pcap, section, udp

import tickcap as tc
from tickcap import archive
from tickcap.archive import block as blocks
from tickcap.measurement.layouts import to_delta
from tickcap.wire.files import rec
from tickcap.wire.framing import mold
from tickcap.wire.totalview import FIELDS, encode

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
GOLDEN = Path(__file__).with_name("golden-v1.tcap")
GOLDEN_SUMS = {
    "line_a.rec": "4ac850e41ce96ec2",
    "line_b.rec": "b5edb61898e8524d",
    "truth.itch": "5ca5e28d8bb3f3b6",
    "line_a.pcap": "958ca40ff1dd0cd5",
    "line_b.pcap": "dcaedd6c93ed928e",
    "six.pcapng": "366b0e88843706e4",
    "odd.itch": "858a316e11f5414c",
    "notes.txt": "798e4598178931b7",
    "cme_a.cap": "176e86c3b55a5bd7",
    "cme_b.cap": "b8c05446714019f5",
    "iex_a.cap": "f7325c46e1c2f7a3",
    "iex_b.cap": "f19a4142ec7cc577",
    "opra_a.cap": "d09fab12e558ae10",
    "opra_b.cap": "c5443083faf35c86",
}


@pytest.fixture(autouse=True)
def the_model_never_misses(monkeypatch):
    """Packing would hide a faulty model behind plain zstd. Here it may not."""
    model = blocks.model

    def checked(data, *rest):
        sections, content = model(data, *rest), data[: -blocks.SLACK]
        body = b"".join(section for _, section in sections)
        assert np.array_equal(blocks.decode(body, len(content)), content)
        return sections

    monkeypatch.setattr(blocks, "model", checked)


def size(*files, **options):
    """Pack some captures or contents, see that they come back, and count the bytes."""
    files = [tc.Capture.of(f"{i}", f) if isinstance(f, bytes) else f for i, f in enumerate(files)]
    packed = archive.pack_bytes(files, **options)
    assert list(archive.unpack_bytes(packed).values()) == [file.read_bytes() for file in files]
    return len(packed)


def delta_zlib6(events):
    return len(zlib.compress(to_delta(events), 6))


def binaryfile(messages):
    return b"".join(len(message).to_bytes(2) + message for message in messages)


def rewritten(events, **columns):
    """A BinaryFILE of the same order flow, with some fields replaced."""
    messages = []
    for row in pd.DataFrame(events).assign(**columns).to_dict("records"):
        kind = chr(row.pop("kind"))
        row |= {"new_ref": row["ref2"], "match": row["ref2"], "stock": "OTHER"}
        messages.append(encode(kind, **{k: v for k, v in row.items() if k in FIELDS[kind]}))
    return tc.Capture.of("other.itch", binaryfile(messages))


def other_feeds():
    """Two lines each of packets in the framings of CME, IEX and OPRA, which share their delays."""
    dice, packets = random.Random(0), []
    for seq in range(1, 100):
        sent = 1_790_602_200 * 10**9 + seq * 10**6 + dice.randrange(10**5)
        cme = struct.pack("<IQH8xQ", seq, sent, 18, sent - dice.randrange(99))
        quote = struct.pack("<HcxQ", 10, b"8", sent - 50) * (seq % 3)
        iex = struct.pack("<B11xHH8xQQ", 1, len(quote), seq % 3, seq, sent) + quote
        opra = struct.pack(">BHcxxIBII2x", 6, 25, b"O", 2 * seq, 2, *divmod(sent, 10**9)) + b"data"
        packets.append((sent + dice.randrange(10**5), cme, iex, opra))
    return [rec((p[0] + skew, p[feed]) for p in packets) for feed in (1, 2, 3) for skew in (0, 700)]


@pytest.fixture(scope="module")
def session():
    return tc.simulate(minutes=0.05)


@pytest.fixture(scope="module")
def samples(session, tmp_path_factory):
    """The same few seconds in each format."""
    folder = tmp_path_factory.mktemp("pcap")
    payloads = [p.payload(i) for p in session.lines[0] for i in range(200)]
    frames = (packet(ethernet(ipv4(udp(p))), 10**15 + 7 * i) for i, p in enumerate(payloads))
    return {
        "rec": session.lines[0].read_bytes(),
        "itch": session.truth.read_bytes(),
        "pcap": session.write(folder, "pcap")[0].read_bytes(),
        "pcapng": section() + interface() + b"".join(frames),
    }


# Sizes


@pytest.mark.parametrize("seed", [1, *(pytest.param(s, marks=pytest.mark.slow) for s in (2, 99))])
def test_both_lines_and_their_records_are_smaller_than_delta_columns(seed):
    lines = tc.simulate(seed=seed).lines
    events = tc.normalise(lines)
    packed, peer = archive.pack_records(events), delta_zlib6(events)
    assert size(*lines) <= 0.67 * peer
    assert len(packed) <= 0.5 * peer
    assert np.array_equal(archive.unpack_records(packed), events)


def test_a_thin_stock_of_another_year_takes_half_of_delta_columns(shared):
    from sizes.archives import as_itch

    file = as_itch(next(shared.rglob("arl-*-orders.csv")))
    assert size(file) <= 0.5 * delta_zlib6(tc.normalise(file))


def test_a_real_stock_takes_half_of_delta_columns_as_a_file_and_as_records(shared):
    file = tc.read(shared / "itch/aapl-20191230.itch")
    events = tc.normalise(file)
    assert max(size(file), len(archive.pack_records(events))) <= 0.5 * delta_zlib6(events)


OTHER_STOCKS = {
    "under a dollar": dict(price=lambda e: np.maximum(e.price.astype(int) // 100 - 25_000, 1)),
    "expensive": dict(price=lambda e: np.minimum(e.price.astype(int) * 10, 2 * 10**9)),
    "trades at half cents": dict(price=lambda e: e.price + 50 * (e.kind == ord("P"))),
    "references in one lane": dict(ref=lambda e: e.ref // 4, ref2=lambda e: e.ref2 // 4),
    "ten times as busy": dict(ts=lambda e: e.ts // 10),
    "times in microseconds": dict(ts=lambda e: e.ts // 1000 * 1000),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_STOCKS)
def test_the_gain_does_not_rest_on_one_stocks_habits(shared, name):
    file = rewritten(tc.normalise(shared / "itch/aapl-20191230.itch"), **OTHER_STOCKS[name])
    assert size(file) <= 0.5 * delta_zlib6(tc.normalise(file))


def test_files_of_many_instruments_gain_too(shared):
    simulated = tc.simulate(minutes=0.1, rate=10_000, instruments=3000).truth
    for file, bound in (simulated, 0.5), (tc.read(shared / "itch/open-20191230.itch"), 0.75):
        assert size(file) <= bound * delta_zlib6(tc.normalise(file))


def test_real_captures_of_other_feeds_are_smaller_than_zstd_19(shared):
    cme = tc.read(shared / "other-feeds/cme-two-lines.pcapng")
    assert size(cme) <= 0.8 * len(zstandard.compress(cme.read_bytes(), 19))
    iex = shared / "other-feeds/iex-deep.pcap.zst"  # stored at level 19
    assert size(tc.read(iex)) <= 0.67 * iex.stat().st_size


def test_headers_and_checksums_cost_next_to_nothing(tmp_path):
    session = tc.simulate(minutes=1)
    assert size(*map(tc.read, session.write(tmp_path, "pcap")[:2])) < 1.02 * size(*session.lines)


def test_any_other_file_is_at_most_a_header_larger_than_zstd_9(samples):
    noise, text = random.Random(1).randbytes, Path(__file__).read_bytes()
    words = [text[i : i + 900] for i in range(0, len(text), 97)]
    for content in (
        *(b"", b"x", text, noise(100_000), bytes(100_000), gzip.compress(text)),
        samples["itch"] * 40,
        samples["rec"][:12] + text * 100,
        rec((i, word) for i, word in enumerate(words)),
        pcap(ethernet(ipv4(udp(word))) for word in words),
        pcap(ethernet(ipv4(word, protocol=6)) for word in words),
    ):
        assert size(content) <= len(zstandard.compress(content, 9)) + 300


# Round trips


def test_every_real_file_comes_back(shared):
    files = [path for path in sorted(shared.rglob("*.*")) if path.stat().st_size < 1 << 20]
    size(*(tc.Capture.of(f"{i}{path.suffix}", path.read_bytes()) for i, path in enumerate(files)))


@pytest.mark.parametrize("block_bytes", [1 << 10, 1 << 14, 1 << 23])
def test_files_of_every_format_share_an_archive(samples, session, block_bytes):
    size(*samples.values(), session.lines[1], b"notes", b"", block_bytes=block_bytes)


@pytest.mark.parametrize("format", ["rec", "itch", "pcap", "pcapng"])
def test_a_capture_comes_back_however_it_is_corrupted(samples, format):
    dice, whole = random.Random(format), samples[format][:6000]
    for _ in range(60):
        data = bytearray(whole[: dice.randrange(1, len(whole))])
        for _ in range(dice.choice([0, 1, 3, 30])):
            at, span = dice.randrange(len(data)), dice.choice([1, 1, 1, 8])
            data[at : at + dice.choice([span] * 9 + [0])] = dice.randbytes(span)
        size(bytes(data), whole)


@pytest.mark.parametrize("seed", range(20))
def test_messages_come_back_whatever_their_fields_hold(seed):
    dice = random.Random(seed)

    def message():
        kind = dice.choice([*FIELDS, *"AAAAFDDEECXUUP"])
        fields = {
            name: dice.choice(
                [0, 1, 2, 3, 83, 100, 256**n - 1, 256**n // 2, dice.randrange(256**n)]
            )
            for name, (_, n) in FIELDS[kind].items()
            if name != "kind"
        }
        whole = encode(kind, **fields)
        return dice.choice([whole] * 20 + [whole[:-1], whole + b"!", b"?" + whole, whole[:1]])

    messages = [encode("S"), *(message() for _ in range(400))]
    packets = [mold("S", dice.randrange(9), messages[i : i + i % 4]) for i in range(400)]
    lines = (rec((dice.choice([1, 2**63 - 1, i]), p) for i, p in enumerate(packets)) for _ in "ab")
    size(binaryfile(messages), *lines)


def test_any_records_come_back():
    noise = np.frombuffer(random.Random(0).randbytes(56 * 2000), tc.RECORD).copy()
    noise["kind"][::2] = np.resize(list(b"AFDXECUP"), 1000)
    for events in noise, noise[::3], noise[:0]:
        assert archive.unpack_records(archive.pack_records(events)).tobytes() == events.tobytes()


def test_orders_deeper_than_the_model_remembers_come_back():
    adds = [encode("A", locate=1, ref=ref, ts=ref, qty=100, price=500) for ref in range(10_000)]
    size(binaryfile(adds + [encode("D", locate=1, ref=ref) for ref in range(10_000)]))


def test_every_kind_of_frame_comes_back():
    payloads = [mold("S", i, [encode("D", ts=i, ref=i)]) for i in range(9)] + [b"", b"?"]
    datagrams = [ipv4(udp(p), options=options) for p in payloads for options in (b"", b"E" * 4)]
    frames = [ethernet(d, tags=[(0x8100, 7)] * (len(d) % 3)) + b"trailer" for d in datagrams]
    frames += [ethernet(ipv6(udp(p)), V6) for p in payloads] + [ethernet(b"stray", 0x0806)]
    for order, tick_ns in itertools.product("<>", (1, 1000)):
        size(pcap(frames, order=order, tick_ns=tick_ns), pcap(datagrams, 101, order, tick_ns))
        start = section(order) + interface(order=order)
        simple = [block(3, struct.pack(order + "I", len(f)) + f, order) for f in frames]
        size(start + b"".join(packet(f, order=order) for f in frames), start + b"".join(simple))
    bare = [block(3, struct.pack("<I", len(d)) + d) for d in datagrams]
    size(section() + interface(link=101) + b"".join(bare))


def test_other_framings_come_back_with_their_times_of_sending_predicted():
    files = other_feeds()
    for lines in files[:2], files[2:4], files[4:]:
        assert size(*lines) < len(zstandard.compress(b"".join(lines), 9))


def test_a_block_of_too_many_shapes_goes_to_zstd():
    kinds = itertools.product(range(256), range(70))
    size(binaryfile([encode("S"), *(bytes([kind]) + bytes(n) for kind, n in kinds)]))


def test_the_golden_archive_opens():
    """It was written by the first release, from simulated data. Never replace it: add another."""
    files = archive.unpack_bytes(GOLDEN.read_bytes())
    sums = {name: hashlib.sha256(data).hexdigest()[:16] for name, data in files.items()}
    assert sums == GOLDEN_SUMS
    second = archive.members(GOLDEN, start="09:30:01", end="09:30:02")
    assert len(tc.normalise([file for file in second if file.name.endswith(".rec")])) > 0


def test_the_golden_archive_of_format_2_opens():
    """Simulated orders and quotes, in every wrapping that the model knows. Never replace it."""
    files = archive.unpack_bytes(GOLDEN.with_name("golden-v2.tcap").read_bytes())
    whole = b"".join(name.encode() + data for name, data in files.items())
    assert hashlib.sha256(whole).hexdigest()[:16] == "01dd1212f74bbd93"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.parametrize(
    "feed", [{"instruments": 2000}, {"feed": "options", "instruments": 5000, "exchanges": 2}]
)
def test_memory_does_not_grow_with_the_input(tmp_path, feed):
    job = """
import sys, tickcap as tc
tc.pack([sys.argv[1] + f"/line_{x}.pcap" for x in "ab"], sys.argv[1] + "/a.tcap")
tc.unpack(sys.argv[1] + "/a.tcap", sys.argv[1] + "/back")
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    peaks = []
    for minutes in (0.001, 1, 3):  # the first may compile
        folder = tmp_path / str(minutes)
        tc.simulate(minutes, rate=16_000, **feed).write(folder, "pcap")
        peaks.append(int(subprocess.check_output([sys.executable, "-c", job, folder])) >> 10)
        for file in folder.rglob("*.pcap"):
            file.unlink()
    assert peaks[2] < peaks[1] + 150
