import math
from functools import partial

import pytest
import torch

from flash_attn import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from tests.attention.definition import (
    assert_close,
    assert_same_training,
    offsets,
    packed_attention,
    rows_of,
)
from tests.attention.marks import sampled

LENGTHS = {
    "self": ([130, 1, 64, 300],) * 2,
    "cross": ([3, 200, 129], [260, 17, 128]),
    "empty sequences": ([0, 70, 5, 0, 9], [4, 0, 140, 0, 9]),
    "many short": ([3, 1, 7, 2] * 10,) * 2,
}


def compare(on, q_lengths, k_lengths, dim=64, spare=0, hint=None, extra=None, tail=(), **options):
    q = on.randn(sum(q_lengths) + spare, 4, dim)
    k, v = on.randn(2, sum(k_lengths) + spare, 2, dim)
    sequences = {
        "cu_seqlens_q": on.ints([*offsets(q_lengths), *tail]),
        "cu_seqlens_k": on.ints([*offsets(k_lengths), *tail]),
        "max_seqlen_q": max(q_lengths) if hint is None else hint,
        "max_seqlen_k": max(k_lengths) if hint is None else hint,
    }
    assert_same_training(
        {"q": q, "k": k, "v": v, **(extra or {})},
        partial(flash_attn_varlen_func, **sequences, **options, return_attn_probs=True),
        partial(packed_attention, q_rows=rows_of(q_lengths), k_rows=rows_of(k_lengths), **options),
        through_lse=bool(extra),
    )


@pytest.mark.parametrize("causal", sampled([False, True], True), ids=["full", "causal"])
@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
def test_lengths(on, lengths, causal):
    compare(on, *lengths, dim=128 if causal else 64, causal=causal)


@pytest.mark.parametrize("dim", [40, 96, 192, 256])
def test_head_sizes_with_window_and_softcap(on, dim):
    compare(on, *LENGTHS["cross"], dim, window_size=(50, 20), softcap=8.0)


@pytest.mark.leaves_hopper
def test_alibi(on):
    compare(on, *LENGTHS["cross"], alibi_slopes=torch.rand(4, device=on.device) / 4)


def test_sinks(on):
    compare(on, *LENGTHS["empty sequences"], extra={"s_aux": on.randn(4) + 2}, causal=True)


@pytest.mark.sanitize
def test_rows_past_the_last_sequence_are_zero(on):
    compare(on, *LENGTHS["self"], spare=150)


@pytest.mark.sanitize
@pytest.mark.parametrize("tail", [[0], [-1] * 3, [0] * 100], ids=["one 0", "-1", "many 0"])
@pytest.mark.parametrize(
    "lengths",
    [LENGTHS["self"], LENGTHS["empty sequences"], ([0] * 40 + [1, 1], [0] * 40 + [900, 70])],
    ids=["self", "empty sequences", "decode after empty ones"],
)
def test_offsets_in_a_fixed_buffer(on, lengths, tail):
    """CUDA graphs need a buffer of one size, and callers leave its end at 0 or -1."""
    compare(on, *lengths, spare=len(tail) - 1, tail=tail, causal=True)


def test_spare_rows_do_not_reach_the_sinks_gradient(on):
    q, cu, sinks = on.randn(90, 2, 64), on.ints([0, 40]), on.randn(2).requires_grad_()
    outs = (flash_attn_varlen_func(x, x, x, cu, cu, 40, 40, s_aux=sinks) for x in (q, q[:40]))
    assert_close(*(torch.autograd.grad(out.sum(), sinks)[0] for out in outs))


@pytest.mark.parametrize("hint", [1, 10**9, torch.tensor(300)], ids=["low", "high", "tensor"])
def test_longest_length_is_only_a_hint(on, hint):
    compare(on, *LENGTHS["self"], hint=hint, causal=True)


def test_int64_and_strided_offsets(on):
    q, cu = on.randn(100, 2, 64), on.ints([0, 30, 100])
    wanted = flash_attn_varlen_func(q, q, q, cu, cu, 70, 70)
    strided = cu.repeat_interleave(2)[::2]
    assert torch.equal(flash_attn_varlen_func(q, q, q, cu.long(), strided, 70, 70), wanted)


def test_nan_stays_in_its_own_sequence(on):
    qkv, cu = on.randn(300, 3, 2, 128), on.ints([0, 70, 140, 300])
    qkv[:70] = qkv[140:] = math.nan
    out = flash_attn_varlen_qkvpacked_func(qkv.requires_grad_(), cu, 160)
    (dqkv,) = torch.autograd.grad(out, qkv, out.detach())
    assert out[70:140].isfinite().all() and dqkv[70:140].isfinite().all()


def test_packed_forms(on):
    lengths = [100, 7, 150]
    cu, rows = on.ints(offsets(lengths)), rows_of(lengths)
    assert_same_training(
        {"qkv": on.randn(257, 3, 2, 64)},
        lambda qkv: flash_attn_varlen_qkvpacked_func(qkv, cu, 150, return_attn_probs=True),
        lambda qkv: packed_attention(*qkv.unbind(1), rows, rows),
    )
    assert_same_training(
        {"q": on.randn(257, 4, 64), "kv": on.randn(257, 2, 2, 64)},
        lambda q, kv: flash_attn_varlen_kvpacked_func(
            q, kv, cu, cu, 150, 150, return_attn_probs=True
        ),
        lambda q, kv: packed_attention(q, *kv.unbind(1), rows, rows),
    )
