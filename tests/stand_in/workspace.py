"""How much memory the kernels address through each pointer that may lie in the workspace."""

import itertools

from tests.stand_in.harness import Memset
from tests.stand_in.script import BASE


def _tensor(p, name):
    """Of q's shape."""
    batches = 1 if p["pass.queries.offsets"] else p["pass.batch"]
    counts = {"batch": batches, "row": p["pass.queries.rows"], "head": p["pass.heads"]}
    return max(count * p[f"{name}.{axis}_stride"] for axis, count in counts.items())


def _widened(p, name):
    """So many rows of K or V for each query."""
    batches = 1 if p["pass.queries.offsets"] else p["pass.batch"]
    rows = p["pass.queries.rows"] * p["widened.keys_per_query"]
    assert p[f"{name}.head_stride"] == rows * p[f"{name}.row_stride"]
    return batches * p["pass.kv_heads"] * p[f"{name}.head_stride"]


def _sum(p, name):
    return 4 * p[f"{name}.heads"] * p[f"{name}.rows"] * p[f"{name}.width"]


def _splits(p):
    """One for each sequence from -1 to one past a filler, or for each share of a decode."""
    if p["partials.fixed_parts.value"] > 1:
        return 16 * 3
    if p["launch"].kernel.startswith("merge"):
        return 16 * (p["schedule.heads.value"] + 3)
    return 16 * (p.get("shares.count", p["pass.batch"]) + 3)


def _statistics(p):
    return 4 * p["pass.heads"] * p["scratch.stats_rows"]


def _key_sums(p, name):
    batches = 1 if p["pass.keys.offsets"] else p["pass.batch"]
    columns = p["pass.head_dim"] + p["pass.value_dim"]
    row = 8 if name == "largest" else columns * (8 if p["sums.largest.data"] else 4)
    assert p[f"sums.{name}.head_stride"] == row
    return batches * p["pass.keys.rows"] * p["pass.kv_heads"] * row


def _regions(p):
    return p["choosers.heads"] * p["choosers.rounds"]


def _block_results(p):
    """Their rows."""
    return p["results.heads"] * p["choosers.capacity"] * p["pass.group.value"]


def _lists(p, axis):
    """Of the block mask that a launch makes."""
    planes = p["blocks.count"] // (p["blocks.queries.value"] * p["blocks.keys.value"])
    return 8 * planes * p["members"] * p[f"blocks.{axis}.value"]


def _given_lists(p, name, rows):
    counts = {"batch": p["pass.batch"], "head": p["pass.heads"], "block": -(-rows // 128)}
    return 8 + 4 * sum((n - 1) * p[f"masks.blocks.{name}.{x}_stride"] for x, n in counts.items())


def _aligned_bias(p):
    counts = {"batch": "pass.batch", "head": "pass.heads", "query": "pass.queries.rows"}
    outer = sum((p[n] - 1) * p[f"masks.bias.{axis}_stride"] for axis, n in counts.items())
    return outer + p["pass.cache.capacity"] * p["masks.bias.key_stride"]


def _copied_indices(p, name):
    blocks = -(-p["pass.queries.rows"] // 2 ** p[f"{name}.query_shift"])
    counts = {"batch": p["pass.batch"], "block": blocks, "head": p["pass.kv_heads"]}
    outer = sum((n - 1) * p[f"{name}.{axis}_stride"] for axis, n in counts.items())
    return outer + 4 * p[f"{name}.entries"]


_SUMS = [*(f"scratch.d{x}" for x in "qkv"), *(f"gradients[{i}].from" for i in range(3))]
_AXES = ("queries", "keys")
_SORTED_OFFSETS = [f"{owner}{axis}.offsets" for owner in ("", "pass.") for axis in _AXES]
_RANKS = [name.format(x) for name in ("{}.longs", "{}.shorts", "pass.{}.ranks") for x in _AXES]


def _int8(p, keys, fixed, of_channel):
    """Of structs of so many bytes, for each KV head and so many keys."""
    dim = 64 if max(p["pass.head_dim"], p["pass.value_dim"]) <= 64 else 128
    rows = p["pass.keys.rows"]
    slots = p["pass.batch"] * -(-rows // keys)
    if p["pass.keys.offsets"]:  # each sequence that the launch takes adds a slot
        slots = rows // keys + p["int8.tile_slots"] - rows // 64
    return slots * p["pass.kv_heads"] * (fixed + of_channel * dim)


# In bytes, from the fields of the launch's parameters.
EXTENTS = {
    "": lambda p: 4,  # a counter that is a parameter of its own
    "schedule.counter": lambda p: 4,
    "place": lambda p: 4,
    "partials.out": lambda p: 4 * p["partials.rows"] * p["pass.value_dim"],
    "partials.weights": lambda p: 8 * p["partials.rows"],
    "partials.splits": _splits,
    **dict.fromkeys(_SORTED_OFFSETS, lambda p: 4 * (p["pass.batch"] + 1)),
    **dict.fromkeys(_RANKS, lambda p: 8 * (p["pass.batch"] + 3)),
    "transposed_v.data": lambda p: p["pass.kv_heads"] * p["transposed_v.head_stride"],
    **{f"widened.{x}.data": lambda p, x=x: _widened(p, f"widened.{x}") for x in "kv"},
    "rotated_q.data": lambda p: _tensor(p, "rotated_q"),
    "pass.q.data": lambda p: _tensor(p, "pass.q"),
    "scratch.sweep.next_slice": lambda p: 4 * p["scratch.sweep.counters"],
    "sweep.next_slice": lambda p: 4 * p["sweep.counters"],
    "scratch.counters": lambda p: 12,
    "scratch.lse": _statistics,
    "scratch.minus_delta": _statistics,
    "scratch.norms": _statistics,
    **{f"{name}.data": lambda p, name=name: _sum(p, name) for name in _SUMS},
    "table": lambda p: 4 * p["blocks.count"],
    "by_query": lambda p: _lists(p, "queries"),
    "by_key": lambda p: _lists(p, "keys"),
    "runs": lambda p: 12 * p["blocks.count"] * (2 if p["by_key"] else 1),
    "bitmaps": lambda p: 2048 * p["blocks.count"] * (2 if p["by_key"] else 1),
    "masks.blocks.by_query.data": lambda p: _given_lists(p, "by_query", p["pass.queries.rows"]),
    "masks.blocks.by_key.data": lambda p: _given_lists(p, "by_key", p["pass.keys.rows"]),
    "masks.blocks.runs": lambda p: 12 * p["masks.blocks.run_count"],
    "masks.blocks.bitmaps": lambda p: 2048 * p["masks.blocks.bitmap_count"],
    "copy": lambda p: 4 * p["tasks.count"] * p["indices.entries"],
    "indices.data": lambda p: _copied_indices(p, "indices"),
    "gathering.indices.data": lambda p: _copied_indices(p, "gathering.indices"),
    "to": lambda p: 16 * p["vectors.count"],
    "masks.bias.data": _aligned_bias,
    "partial_tiles": lambda p: 4 * 64 * 64 * p["parts"] * p["owned.count"],
    "int8.tiles": lambda p: _int8(p, 64, 512, 128),
    "int8.biases": lambda p: _int8(p, 64, 256, 0) // p["pass.kv_heads"],
    "int8.surveys": lambda p: _int8(p, 512, 16, 16),
    "int8.channels": lambda p: _int8(p | {"pass.keys.offsets": 0}, 2**30, 16, 10),
    "sums.rows.data": lambda p: _key_sums(p, "rows"),
    "sums.largest.data": lambda p: _key_sums(p, "largest"),
    "choosers.counters": lambda p: (
        4 * _regions(p) * (1 + p["choosers.lists"] * (p["choosers.chunks"] + 1))
    ),
    "choosers.items": lambda p: 16 * _regions(p) * p["choosers.capacity"],
    "results.out": lambda p: _block_results(p) * p["results.row_bytes"],
    "results.weights": lambda p: 8 * _block_results(p),
}


def _lengths(call, axis):
    offsets = call[f"cu_seqlens_{axis}"]
    packed = offsets and [max(end - start, 0) for start, end in itertools.pairwise(offsets.values)]
    return packed or [call[f"{axis}_rows"]] * call["batch"]


def _least_sizes(call, most_short_rows):
    """For a pointer, the fields that give its array's shape, and what the call needs of them."""
    pairs = zip(_lengths(call, "q"), _lengths(call, "k"), strict=True)
    longs = [{"q": q, "k": k} for q, k in pairs if q + k > most_short_rows]

    def padded_rows(axis, granule):
        return sum(-(-lengths[axis] // granule) * granule for lengths in longs)

    sums = {"dq": ("q", "head_dim"), "dk": ("k", "head_dim"), "dv": ("k", "value_dim")}
    return {
        "scratch.lse": {"scratch.stats_rows": padded_rows("q", 128)},
        **{
            f"scratch.{name}.data": {
                f"scratch.{name}.rows": padded_rows(axis, 16),
                f"scratch.{name}.width": call[width],
            }
            for name, (axis, width) in sums.items()
        },
    }


def faults(outcome):
    """Every address must lie in a caller's buffer, or in a part of the workspace of its own."""
    sorts = [k.parameters[0] for k in outcome.launches if k.kernel.startswith("sort")]
    call, parts = outcome.call, {}
    least = _least_sizes(call, sorts[0]["most_short_rows"] if sorts else 0)

    def claim(name, address, extent):
        offset = address - BASE
        if offset >= call.end:
            start = offset - call.end
            parts[start] = max(parts.get(start, (0, "")), (start + extent(), name))
        elif not any(0 <= offset - buffer.offset < buffer.bytes for buffer in call.buffers):
            yield f"{name} points at none of the call's memory"

    for event in outcome.events:
        if isinstance(event, Memset):
            yield from claim("a memset", event.address, lambda event=event: event.bytes)
            continue
        p = {name: value for parameter in event.parameters for name, value in parameter.items()}
        p["launch"] = event
        for name in filter(p.get, event.pointers):
            if name.endswith("opaque[0]"):  # a tensor map has no end; another pointer tells it
                yield from claim(name, p[name], lambda: 1)
            elif name.endswith(("sweep.zeroed", "sweep.finished", "sweep.converted")):
                array = name.rpartition(".")[0] + ".next_slice"
                if not 0 < p[name] - p[array] < EXTENTS[array](p):
                    yield f"{name} lies outside the sweeper's counters"
            elif name.endswith("schedule.end"):
                if p[name] - 8 * (call["batch"] + 2) not in map(p.get, _RANKS):
                    yield f"{name} is not the last rank of an axis"
            elif name not in EXTENTS and p[name] - BASE >= call.end:
                yield f"{name} is in the workspace: add its extent to {__name__}"
            else:
                yield from claim(name, p[name], lambda name=name, p=p: EXTENTS[name](p))
            for size, needed in least.get(name, {}).items():
                if p[size] < needed:
                    yield f"{size} is {p[size]}, and the sequences need {needed}"
        # The split kernel keeps to the rows that there are, so only a decode can need more.
        parts_each = p.get("partials.fixed_parts.value", 1)
        sets = 2 * p.get("shares.count", 0) + (parts_each > 1) * parts_each * call["batch"]
        decoded = sets * p.get("partials.longest_q", 0) * call["heads"]
        if p.get("partials.rows", 0) < decoded:
            yield f"the decode kernel's shares need {decoded} partial rows"

    for start, (end, name) in parts.items():
        later = (other for other in parts if other > start and other % 256 == 0)
        if end > min((*later, outcome.workspace_bytes)):
            yield f"{name} reaches from {start} to {end}, beyond its part of the workspace"
