"""What is measured, and how much work each case is."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch

UNITS = {
    "forward": "TFLOP/s",
    "backward": "TFLOP/s",
    "models": "TFLOP/s",
    "off-grid": "TFLOP/s",
    "fp8": "TFLOP/s",
    "decode": "GB/s",
    "host": "µs per call",
    "training": "tokens/s",
    "fused": "µs",
    "memory": "MiB",
}
_TOKENS = 16384


@dataclass(frozen=True)
class Workload:
    """One attention call. Sequences of different lengths are packed, unless they are in a cache."""

    group: str
    keys: tuple[int, ...]  # the length of each sequence
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    queries: int | None = None  # of each sequence; by default as many as its keys
    causal: bool = True
    window: int | None = None  # how many earlier keys a query sees
    page: int | None = None
    dtype: torch.dtype = torch.bfloat16
    backward: bool = False

    @property
    def ragged(self) -> bool:
        """Whether the lengths differ."""
        return len(set(self.keys)) > 1

    def __str__(self) -> str:
        length = f"≤{max(self.keys)}" if self.ragged else self.keys[0]
        words = [
            f"{len(self.keys)} x {length}",
            f"q{self.queries}" if self.queries else "",
            f"h{self.heads}/{self.kv_heads} d{self.dim}",
            "causal" if self.causal else "",
            f"window {self.window}" if self.window else "",
            f"page {self.page}" if self.page else "",
            "fp16" if self.dtype == torch.float16 else "",
            "backward" if self.backward and self.group != "backward" else "",
        ]
        return " ".join(filter(None, words))

    def figure(self, seconds: float) -> float:
        """A call's duration in the unit of its group."""
        if self.group == "host":
            return seconds * 1e6
        if self.group == "decode":  # the keys and values that must be read
            return (
                2 * sum(self.keys) * self.kv_heads * self.dim * self.dtype.itemsize / seconds / 1e9
            )
        products = 5 if self.backward else 2
        pairs = sum(map(self._visible_pairs, self.keys))
        return 2 * products * pairs * self.heads * self.dim / seconds / 1e12

    def shrunk(self, divisor: int) -> "Workload":
        """The same case with fewer and shorter sequences."""
        return replace(
            self,
            keys=tuple(-(-length // divisor) for length in self.keys[:2]),
            queries=self.queries and -(-self.queries // divisor),
        )

    def _visible_pairs(self, keys: int) -> int:
        queries = self.queries or keys
        if not self.causal:
            return queries * keys
        reach = keys if self.window is None else self.window + 1
        return sum(min(row + 1, reach) for row in range(max(keys - queries, 0), keys))


def _documents(count: int, mean: int) -> tuple[int, ...]:
    rng = random.Random(count)
    return tuple(16 + int(rng.expovariate(1 / mean)) for _ in range(count))


def workloads() -> Iterator[Workload]:
    """Every single attention call, in the order of `UNITS`."""
    for group in ("forward", "backward"):
        for dim, length, causal in product((64, 128, 256), (2048, _TOKENS), (False, True)):
            keys, heads = (length,) * (_TOKENS // length), 2048 // dim
            yield Workload(
                group, keys, heads, heads, dim, None, causal, backward=group == "backward"
            )
    for backward in (False, True):
        yield Workload("models", (8192, 8192), backward=backward)
        yield Workload("models", (_TOKENS,), window=1024, backward=backward)
        yield Workload("models", _documents(64, 400), backward=backward)
    yield Workload("off-grid", (4096,) * 4, dim=96)
    yield Workload("off-grid", (4096,) * 4, heads=16, kv_heads=16, dim=192)
    yield Workload("off-grid", (3001,) * 5, dtype=torch.float16)
    yield Workload("off-grid", (3001,) * 5, dtype=torch.float16, backward=True)
    yield Workload("off-grid", (512,) * 8, 24, 24, 64, queries=4096, causal=False)
    for dim, causal in product((128, 256), (False, True)):
        yield Workload("fp8", (_TOKENS,), 2048 // dim, 2048 // dim, dim, causal=causal)
    decode = Workload("decode", (8192,) * 32, queries=1, causal=False)
    yield from (replace(decode, keys=(length,)) for length in (8192, 131072))
    yield from (decode, replace(decode, page=16), replace(decode, keys=_documents(32, 6000)))
    yield Workload("host", (128,), heads=4, kv_heads=4, dim=64)
