"""The mask that a seed stands for, written without the product's code."""

import functools
import math

import numpy as np
import torch


def philox(counter, key):
    """Philox4x32-10, as Random123 defines it."""
    low, half = np.uint64(2**32 - 1), np.uint64(32)
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    for turn in range(10):
        first, second = (
            np.uint64((k + turn * step) % 2**32)
            for k, step in zip(key, (0x9E3779B9, 0xBB67AE85), strict=True)
        )
        p, q = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (q >> half) ^ b ^ first, q & low, (p >> half) ^ d ^ second, p & low
    return a, b, c, d


@functools.lru_cache(maxsize=2)
def kept(seed, shape, width, share):
    row, block = np.indices((math.prod(shape) // width, -(-width // 8)))
    words = np.stack(philox((block, row, 0 * row, 0 * row), (seed % 2**32, seed >> 32)), -1)
    words = words.astype(np.int64)
    draws = np.stack([words, words % 2**16 * 2**16 + words // 2**16], -1).reshape(len(row), -1)
    return torch.from_numpy(draws[:, :width] >= math.floor(share * 2**32)).reshape(shape)
