"""Find the keywords in a stretch of log. One pass rules out nearly all of them at once."""

import numpy as np
from numpy.typing import NDArray

# Every message that matters has one of these in it, or near it. Each has a `|` before five of its
# characters that ordinary output seldom has. The sieve has room for 32.
MARKED = (
    *("|Error", "e|rror:", "|Exception", "T|raceback", 'F|ile "', "Proces|sGroup", "NCCL| WARN"),
    *("cu|daDev", "|[Gloo]", "|MEMBER", "stor|e_based", "worl|d_size", "|OMP_NUM", "laun|ch.py"),
    *("exi|tcode", "| signal", "term|inated", "worker| died", "succe|ssfully"),
)
KEYWORDS = tuple(marked.replace("|", "") for marked in MARKED)
SPREAD, BITS = np.uint32(0x9E3779B1), np.uint32(16)


def _sieve() -> NDArray[np.uint32]:
    """Of five characters, four begin at an even offset. Their hash leads to the keyword's bit."""
    sieve = np.zeros(1 << 16, np.uint32)
    for bit, marked in enumerate(MARKED):
        rare = marked.partition("|")[2].encode()
        sieve[np.frombuffer(rare[:4] + rare[1:5], np.uint32) * SPREAD >> BITS] |= 1 << bit
    return sieve


SIEVE = _sieve()


def possible_keywords(text: str) -> list[str]:
    data, bits = (text + " " * 8).encode(), 0
    for offset in (0, 2):
        hashes = np.frombuffer(data, np.uint32, len(data) // 4 - 1, offset) * SPREAD
        hashes >>= BITS
        bits |= int(np.bitwise_or.reduce(SIEVE.take(hashes, mode="wrap")))
    return [keyword for bit, keyword in enumerate(KEYWORDS) if bits >> bit & 1]
