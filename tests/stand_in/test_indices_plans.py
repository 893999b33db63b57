"""What the plans of calls with indices do to keep the right data in L2."""

import pytest

from tests.stand_in import workspace
from tests.stand_in.calls import ELEMENTS
from tests.stand_in.test_cache_plans import Described, main_fields, outcomes, stems

pytestmark = pytest.mark.slow

EVICT_FIRST = 0x12F0000000000000


def chosen(direction, batch, queries, keys, heads, dims, entries):
    """Each query names single keys. Where the two sizes differ, the call has qv."""
    made = Described(direction, batch, heads, dims, q_rows=queries, k_rows=keys, k_batches=batch)
    wide = (queries, heads[0], dims[1])
    shapes = {
        "q": (queries, heads[0], dims[0]),
        "k": (keys, heads[1], dims[0]),
        "v": (keys, heads[1], dims[1]),
        "out": wide,
        **({"qv": wide} if dims[0] != dims[1] else {}),
    }
    for prefix in ("attention.", "d") if direction == "backward" else ("attention.",):
        for name, shape in shapes.items():
            made.tensor(prefix + name, *shape)
    indices = {"data": made.buffer(), "element": ELEMENTS["int32"], "entries": entries}
    indices |= {"batch_stride": queries * entries, "block_stride": entries}
    indices |= {"block_queries": 1, "block_keys": 1}
    made.set(**{f"indices.{key}": value for key, value in indices.items()})
    made.call.fields |= {"delta": made.buffer()} if direction == "backward" else {}
    return made.call


@pytest.mark.parametrize(
    ("keys", "entries", "orders"), [(32768, 2048, True), (8192, 2048, False), (32768, 128, False)]
)
def test_rows_are_ordered_where_the_sums_exceed_l2(full, keys, entries, orders):
    (outcome,) = outcomes(full, chosen("backward", 2, 512, keys, (64, 1), (64, 512), entries))
    assert "hopper_chosen_latent_backward" in stems(outcome)
    assert ("mark_indices" in stems(outcome)) == bool(main_fields(outcome)["place"]) == orders
    assert list(workspace.faults(outcome)) == []


@pytest.mark.parametrize(
    ("batch", "queries", "dim", "evicts"),
    [(32, 1, 256, True), (128, 1, 256, False), (1, 64, 256, False), (32, 1, 72, False)],
)
def test_only_keys_that_are_read_once_are_evicted_first(full, batch, queries, dim, evicts):
    (outcome,) = outcomes(full, chosen("forward", batch, queries, 65536, (16, 2), (dim, dim), 2048))
    assert "portable_chosen_forward" in stems(outcome)
    assert (main_fields(outcome)["gathering.policy"] == EVICT_FIRST) == evicts
