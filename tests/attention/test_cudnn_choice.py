"""Which calls go to cuDNN. Tensors without memory describe them."""

import math
import random
from dataclasses import replace

import pytest
import torch

from flash_attn.backends.cudnn.choice import Way, choose
from flash_attn.backends.cudnn.graphs import room_for
from flash_attn.backends.cudnn.mending import rows_to_mend
from flash_attn.core.checks import check
from flash_attn.core.request import FIELDS, TENSOR_FIELDS, Request
from flash_attn_dist.cudnn_versions import Versions

RECENT = Versions("2.11.0+cu130", 91900, "1.18.0")
CAUSAL = {"window_right": 0}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def dense(queries=4096, keys=None, batch=2, heads=32, dims=(128, 128), **fields):
    k, v = (empty(batch, keys or queries, heads, dim) for dim in dims)
    return Request(empty(batch, queries, heads, dims[0]), k, v, **fields)


def packed(total=32768, batch=12, longest=8192, **fields):
    q, bounds = empty(total, 32, 128), empty(batch + 1, dtype=torch.int32)
    sequences = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    return Request(q, q, q, **sequences, max_seqlen_q=longest, max_seqlen_k=longest, **fields)


def way_of(request, direction="forward", versions=RECENT):
    return choose(request, check(request), direction, versions)


@pytest.mark.parametrize(
    ("call", "wanted"),
    [
        (dense(**CAUSAL), Way.DENSE),
        (dense(4608, batch=1, heads=24), Way.DENSE),
        (dense(32760, batch=1, heads=12), Way.DENSE),
        (dense(1024, 8192), Way.DENSE),
        (dense(dims=(192, 128), **CAUSAL), Way.DENSE),
        (dense(window_left=4095, **CAUSAL), Way.DENSE),
        (dense(window_left=2047, **CAUSAL), Way.PACKED),
        (packed(**CAUSAL), Way.PACKED),
        (dense(4097), None),  # one step would not earn its plan back
        (dense(512, batch=512), None),
        (dense(1, 2**17), None),
        (dense(8192, 4096, **CAUSAL), None),  # some rows see no key
        (dense(4096, 8192, **CAUSAL), None),  # the diagonal is at the bottom right
        (dense(window_left=2047), None),
        (dense(window_left=127, batch=64, **CAUSAL), None),
        (dense(dims=(256, 256)), None),
        (dense(dims=(100, 100)), None),
        (dense(dims=(64, 128)), None),
        (dense(scale=-0.1), None),
        (dense(batch=256), None),  # beyond 32-bit strides
        (packed(batch=400, longest=200), None),
        (replace(packed(), max_seqlen_q=4096), None),
    ],
)
def test_kinds_of_call(call, wanted):
    assert way_of(call) is way_of(call, "backward") is wanted


HARMLESS = {"scale", "blind_lse", "max_seqlen_q", "max_seqlen_k", "rotary_interleaved", "top_left"}


@pytest.mark.parametrize("field", sorted({*FIELDS[3:]} - HARMLESS))
def test_any_other_field_keeps_a_call_from_the_operator(field):
    """That includes determinism, invariance and lengths, and every field that is added later."""
    request = dense()
    sizes = check(request)
    setattr(request, field, empty(3) if field in TENSOR_FIELDS else 7)
    assert choose(request, sizes, "forward", RECENT) is not Way.DENSE


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({"torch": "2.8.0+cu128"}, (None, None)),
        ({"torch": "2.10.0a0+b558c986e8.nv25.11"}, (Way.DENSE, Way.PACKED)),
        ({"cudnn": None}, (None, None)),
        ({"cudnn": 91001}, (None, None)),
        ({"cudnn": 91002}, (Way.DENSE, None)),
        ({"cudnn": 91400}, (Way.DENSE, None)),
        ({"frontend": None}, (Way.DENSE, None)),
        ({"frontend": "1.9.0"}, (Way.DENSE, None)),
    ],
    ids=str,
)
def test_versions(changes, wanted):
    versions = replace(RECENT, **changes)
    assert tuple(way_of(call, versions=versions) for call in (dense(), packed())) == wanted


@pytest.mark.parametrize(
    ("keys", "cudnn", "wanted"),
    [
        (32760, 91501, Way.DENSE),
        (32760, 91500, None),
        (32704, 93000, None),
        (32768, 91002, Way.DENSE),
    ],
)
def test_a_backward_pass_avoids_the_last_tiles_that_are_known_to_be_wrong(keys, cudnn, wanted):
    call, versions = dense(keys), replace(RECENT, cudnn=cudnn)
    assert way_of(call, "forward", versions) is Way.DENSE
    assert way_of(call, "backward", versions) is wanted


def test_few_lengths_have_a_plan_that_one_step_does_not_earn_back():
    routed = [n for n in range(8, 16385, 8) if way_of(dense(n, batch=1, heads=16, **CAUSAL))]
    assert routed == [*range(4096, 8192, 512), *range(8192, 16385, 1024)]


def test_packed_batches_share_a_few_graphs():
    rng = random.Random(0)
    batches = [(rng.randint(1, 100), rng.randint(8193, 32768)) for _ in range(100)]
    rooms = [room_for(*batch) for batch in batches]
    assert len(set(rooms)) == 4
    for (sequences, rows), room in zip(batches, rooms, strict=True):
        assert sequences <= room[0] and rows <= room[1] < 2 * rows


@pytest.mark.parametrize("length", [1, 255, 256, 257, 511, 512, 700])
@pytest.mark.parametrize("value", [1e5, -1e5, math.nan])
def test_one_bad_lse_anywhere_has_its_sequence_mended(length, value):
    lse = torch.full((length + 1, 1, length), -3e4)
    lse[:length, 0].fill_diagonal_(value)
    rows = rows_to_mend(lse)
    assert (rows[:length] > 2**30).all() and rows[length] == 0
