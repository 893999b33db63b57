"""Caches laid out in the ways that servers do, with NaN wherever a call must not read."""

import math

import torch

from tests.attention.definition import attention


class Cache:
    """k and v for sequences with `used` rows each, paged if there is a page size."""

    def __init__(self, on, used, dim=64, page=0, room=None, value_dim=None, kv_heads=2):
        self.used, batch = list(used), len(used)
        room = room or max(used) + 200
        size, count = (page, -(-room // page)) if page else (room, 1)
        order = torch.randperm(batch * count) if page else torch.arange(batch)
        self.table = order.view(batch, count).to(on.device, torch.int32)
        self.k, self.v = (
            on.randn(batch * count, size, kv_heads, width).fill_(math.nan)
            for width in (dim, value_dim or dim)
        )
        self.arguments = {"cache_seqlens": on.ints(used)}
        for b, length in enumerate(used):
            for store in (self.k, self.v):
                store[self.places(b, 0, length)] = on.randn(length, *store.shape[2:])

    def places(self, sequence, start, stop):
        rows, size = torch.arange(start, stop, device=self.k.device), self.k.shape[1]
        return self.table[sequence].long()[rows // size], rows % size

    def pages(self, added=0):
        """The table, with -1 for the pages that are not in use."""
        starts = torch.arange(self.table.shape[1], device=self.k.device) * self.k.shape[1]
        unused = starts >= self.arguments["cache_seqlens"][:, None] + added
        return self.table.masked_fill(unused, -1)

    def attend(self, queries, added=None, pads=None, **options):
        """The definition's (out, lse) of each sequence, over what the cache holds now."""
        results = []
        for b, q in enumerate(queries):
            keys = self.places(b, pads[b] if pads else 0, self.used[b] + (added[b] if added else 0))
            results.append(attention(q, self.k[keys], self.v[keys], **options))
        return results

    def attend_batch(self, q, added=0, pads=None, **options):
        results = self.attend(q, [added] * len(q), pads, **options)
        return [torch.stack(parts) for parts in zip(*results, strict=True)]
