"""Zstandard with any window that `zstd --long` can write. It takes that much memory: up to 2 GB."""

import io
import sys
from typing import Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


class Reader(io.RawIOBase):
    """Damage is an `OSError` with no number, as it is from the other decompressors."""

    def __init__(self, file: Any) -> None:
        self.file = zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self.file.readinto1(buffer)
        except (EOFError, zstd.ZstdError) as error:
            raise OSError(str(error)) from None
