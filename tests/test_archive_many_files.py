"""A real day is a thousand rotated files: they must fit a small limit on descriptors and memory."""

import gzip
import struct
import subprocess
import sys

import pytest
import zstandard
from test_archive_files import contents
from test_pcap import ethernet, ipv4, pcap, udp

import tickcap as tc
from tickcap import archive
from tickcap.archive import block
from tickcap.wire.files import rec
from tickcap.wire.framing import mold
from tickcap.wire.totalview import encode

PACKETS = 40  # in each file
COMPRESS = {"": bytes, ".gz": gzip.compress, ".zst": zstandard.compress}
JOBS = {
    "pack": "tc.pack('in', 'a.tcap')",
    "unpack": "tc.unpack('a.tcap', 'out')",
    "read": "assert len(tc.normalise('a.tcap')) == int(sys.argv[1])",
}
LIMITED = """
import resource, sys, tickcap as tc
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
{}
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def rotated(turn, delay_us):
    """One second of a line, as a pcap."""
    data = pcap([], tick_ns=1000)
    for n in range(turn * PACKETS, (turn + 1) * PACKETS):
        message = encode("D", ref=n, ts=34_200 * 10**9 + n * 10**9 // PACKETS)
        frame = ethernet(ipv4(udp(mold("S", n + 1, [message]))))
        header = (1_790_602_200 + turn, n % PACKETS * 10**6 // PACKETS + delay_us, len(frame))
        data += struct.pack("<IIII", *header, len(frame)) + frame
    return data


def peaks(folder, count, suffix):
    """The most memory that each job takes, on two lines in so many files."""
    files = {
        f"{line}{turn:04}.pcap": rotated(turn, delay_us)
        for line, delay_us in (("a", 20), ("b", 50))
        for turn in range(count // 2)
    }
    (folder / "in").mkdir(parents=True)
    for name, data in files.items():
        (folder / "in" / (name + suffix)).write_bytes(COMPRESS[suffix](data))
    found = {}
    for name, job in JOBS.items():
        command = [sys.executable, "-c", LIMITED.format(job), str(count // 2 * PACKETS)]
        found[name] = int(subprocess.check_output(command, cwd=folder))
    assert contents(folder / "out") == files
    return found


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.parametrize("suffix", COMPRESS)
def test_ten_times_the_files_take_few_descriptors_and_little_more_memory(tmp_path, suffix):
    peaks(tmp_path / "compiling", 2, suffix)
    few, many = peaks(tmp_path / "few", 110, suffix), peaks(tmp_path / "many", 1100, suffix)
    assert all(many[job] <= 1.5 * few[job] for job in JOBS), (few, many)


@pytest.mark.skipif(sys.platform != "linux", reason="its job reads /proc")
def test_more_files_than_descriptors_may_be_under_way_at_once(tmp_path):
    (tmp_path / "in").mkdir()
    for channel in range(300):
        packets = ((10**18 + n * 1000, mold(f"S{channel}", n, [bytes(900)])) for n in range(1, 60))
        (tmp_path / "in" / f"{channel}.rec").write_bytes(rec(packets))
    job = LIMITED.format(JOBS["pack"])
    subprocess.run([sys.executable, "-c", job], cwd=tmp_path, check=True)
    assert archive.unpack_bytes((tmp_path / "a.tcap").read_bytes()) == contents(tmp_path / "in")


def test_rotated_files_are_read_without_going_back_through_the_archive(monkeypatch):
    files = [
        tc.Capture.of(f"{line}{turn}.pcap", rotated(turn, delay_us))
        for line, delay_us in (("a", 20), ("b", 50))
        for turn in range(30)
    ]
    packed, decode, decoded = archive.pack_bytes(files, 1 << 14), block.decode, []
    monkeypatch.setattr(block, "decode", lambda *args: decoded.append(args) or decode(*args))
    read = {each.name: each.read_bytes() for each in archive.members(packed)}
    assert read == {each.name: each.read_bytes() for each in files}
    assert len(decoded) == len(set(decoded)) > 4


def test_there_is_no_limit_on_the_number_of_files():
    files = {f"{n}.rec": rec([(10**18 + n, mold("S", n + 1, [b"m"]))]) for n in range(4200)}
    packed = archive.pack_bytes([tc.Capture.of(*named) for named in files.items()])
    assert archive.unpack_bytes(packed) == files
