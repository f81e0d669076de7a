"""The lossless archive: raw captures, bit for bit, in fewer bytes than a normalised layout.

`cutting` divides files into blocks by time, and `outline` divides a block into rows, whose fields
`shapes` locates. `packets`, `orders` and `quotes` predict those fields with the operations of
`coder`, the same code in both directions. `block` hands what is left to pcodec and zstd, and
`container` frames and indexes the result. docs/archive.md describes the format.
"""

from tickcap.archive.listing import Listing, contents
from tickcap.archive.packing import Packed, explain, pack, pack_bytes, pack_records
from tickcap.archive.unpacking import Unpacked, members, unpack, unpack_bytes, unpack_records

__all__ = [
    "Listing", "Packed", "Unpacked", "contents", "explain", "members",
    "pack", "pack_bytes", "pack_records",
    "unpack", "unpack_bytes", "unpack_records",
]  # fmt: skip
