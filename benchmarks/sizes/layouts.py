"""data/layouts.csv: the stock session's seven layouts, and its archive, from seed to seed."""

import tickcap as tc

SEEDS = range(1, 21)
KEYS = ["raw_all", "raw", "records", "raw_zlib6", "records_zlib6", "delta_zlib6", "parquet_zstd1"]


def measure(seed: int) -> list[dict]:
    result = tc.measure(tc.simulate(seed=seed).lines, only=[*KEYS, "raw_all_packed"])
    return [
        dict(seed=seed, messages=result.messages, layout=key, bytes_per_message=round(size, 3))
        for key, size in result.bytes_per_message.items()
    ]
