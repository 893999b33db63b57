"""The launches of backward passes: they fill the GPU, and split or fuse only where that pays."""

import pytest

from tests.stand_in import workspace
from tests.stand_in.calls import ELEMENTS
from tests.stand_in.test_cache_plans import Described, main_fields, outcomes, stems

pytestmark = pytest.mark.slow


def dense(batch, queries, keys, heads, dim=128, causal=False, bias=None, **fields):
    sizes = {"q_rows": queries, "k_rows": keys, "k_batches": batch}
    made = Described("backward", batch, heads, (dim, dim), **sizes)
    made.set(window_right=0 if causal else -1)
    for name in ("q", "k", "v", "out"):
        rows, count = (keys, heads[1]) if name in "kv" else (queries, heads[0])
        for prefix in ("attention.", "d"):
            made.tensor(prefix + name, rows, count, dim)
    if bias:
        given = {"data": made.buffer(), "element": ELEMENTS[bias], "key_stride": 1}
        fields |= {f"masks.bias.{key}": value for key, value in given.items()}
    made.call.fields |= {"delta": made.buffer(), **fields}
    return made.call


FEW_TILES = {
    "cross attention": dense(1, 32760, 512, (12, 12)),
    "the same with padding": dense(1, 32760, 512, (12, 12), bias="bool"),
    "a prime group": dense(1, 1024, 1024, (71, 1), 64, causal=True),
    "one KV head in a fixed order": dense(1, 8192, 8192, (8, 1), causal=True, deterministic=1),
}


@pytest.mark.parametrize("gpu", ["H100", "A100"])
@pytest.mark.parametrize("name", FEW_TILES)
def test_few_tiles_of_keys_are_shared_by_enough_jobs(full, name, gpu):
    (outcome,) = outcomes(full, FEW_TILES[name], gpu=gpu)
    assert main_fields(outcome)["schedule.count"] >= 96
    assert stems(outcome).count("convert") == 1 and len(outcome.events) == len(outcome.launches)
    assert list(workspace.faults(outcome)) == []


def test_in_a_fixed_order_each_job_has_its_own_sums(full):
    (outcome,) = outcomes(full, FEW_TILES["one KV head in a fixed order"])
    fields = main_fields(outcome)
    assert fields["scratch.dk.heads"] == fields["schedule.heads.value"] > 1


@pytest.mark.parametrize("gpu", ["H100", "A100"])
def test_many_tiles_are_not_shared(full, gpu):
    calls = dense(16, 1024, 1024, (12, 12), 64, causal=True), dense(1, 4608, 4608, (24, 24))
    assert not any(main_fields(o)["scratch.dk.data"] for o in outcomes(full, *calls, gpu=gpu))


@pytest.mark.parametrize(
    ("length", "kv_heads", "options", "kernel"),
    [
        (8192, 16, {"bias": "bool", "masks.bias.query_stride": 8192}, "fused"),
        (8192, 4, {"bias": "bool", "masks.bias.query_stride": 8192}, "keys"),
        (1024, 4, {"bias": "bool", "masks.bias.query_stride": 1024}, "fused"),
        (8192, 4, {"bias": "bool"}, "fused"),
        (256, 16, {"bias": "bool"}, "keys"),
        (8192, 16, {"bias": "bool", "deterministic": 1}, "keys"),
        (8192, 16, {"bias": "bf16"}, "keys"),
    ],
)
def test_which_masked_passes_are_fused(full, length, kv_heads, options, kernel):
    (outcome,) = outcomes(full, dense(2, length, length, (16, kv_heads), **options))
    assert outcome.kernel.startswith(f"hopper_masked_backward_{kernel}")
