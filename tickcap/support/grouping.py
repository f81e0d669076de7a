"""The last step of a counting sort, which brings equal keys together and keeps their order."""

import numpy as np

from tickcap.support.jit import copy, index, kernel


@kernel
def scatter(rows: np.ndarray, keys: np.ndarray, free: np.ndarray, out: np.ndarray) -> None:
    """Copy each row to `out[free[key]]`, and advance that. `free` begins as each key's start."""
    for i in range(len(keys)):
        copy(out, index(free[keys[i]]), rows, i, 1)
        free[keys[i]] += 1
