"""Random numbers that are the same on every machine and in every version of NumPy.

Number `i` of a stream is SplitMix64's hash of the stream's key and `i`. Each purpose has a stream
of its own, so raising a line's loss removes more packets and leaves all else as it was.
Distributions are tables of quantiles, interpolated in integers: no logarithm is ever taken,
because two machines may round one differently.
"""

from hashlib import sha256

import numpy as np

ONE = 1 << 32  # a roll is a whole number below this


class Dice:
    """Named streams of random numbers, a slice of a session at a time."""

    def __init__(self, *names: object) -> None:
        self.name = "/".join(map(str, names))

    def roll(self, purpose: str, count: int) -> np.ndarray:
        key = int.from_bytes(sha256(f"{self.name}/{purpose}".encode()).digest()[:8])
        x = np.arange(count, dtype=np.uint64) * 0x9E3779B97F4A7C15 + key
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
        x = (x ^ x >> 27) * 0x94D049BB133111EB
        return ((x ^ x >> 31) >> 32).view(np.int64)

    def chance(self, purpose: str, count: int, probability: float) -> np.ndarray:
        return self.roll(purpose, count) < int(probability * ONE)

    def exponential(self, purpose: str, count: int, mean: int) -> np.ndarray:
        return _EXPONENTIAL(self.roll(purpose, count)) * mean >> 24


class Quantiles:
    """Turns rolls into values, given the value at each of some percentiles from 0 to 100."""

    def __init__(self, table: dict[float, int]) -> None:
        self.knots = np.array([int(percent / 100 * ONE) for percent in table], np.int64)
        self.values = np.array(list(table.values()), np.int64)

    def __call__(self, rolls: np.ndarray) -> np.ndarray:
        i = np.searchsorted(self.knots, rolls, "right") - 1
        rise, run = np.diff(self.values)[i], np.diff(self.knots)[i]
        return self.values[i] + (rolls - self.knots[i]) * rise // run


def sticky(values: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Each value repeated until `change` is next true: runs, with the same overall mix."""
    return values[np.maximum.accumulate(np.arange(len(values)) * change)]


# With a mean of 2^24, each step of 2^24 ln(16/15) leaves fifteen sixteenths of the tail.
_EXPONENTIAL = Quantiles(
    {100 - 100 * 15**k / 16**k: k * 1_082_777 for k in range(301)} | {100: 21 << 24}
)
