import pytest
import torch

from flash_attn.layers.rotary import (
    RotaryEmbedding,
    apply_rotary_emb,
    apply_rotary_emb_kv_,
    apply_rotary_emb_qkv_,
    apply_rotary_emb_torch,
)
from flash_attn.ops.triton.rotary import apply_rotary
from tests.attention.definition import assert_close, turn

ANGLES = torch.randn(20, 6, generator=torch.Generator().manual_seed(0))
TABLES = ANGLES.cos(), ANGLES.sin()
STEPS = torch.arange(5)


def assert_same(function, definition, x, inplace):
    """Values and gradients, from a leaf, which is the hardest thing to change in place."""
    leaf, exact = x.clone().requires_grad_(), x.double().requires_grad_()
    got, wanted, seed = function(leaf), definition(exact), torch.randn_like(x)
    assert_close(got, wanted)
    assert torch.equal(leaf, got if inplace else x)
    assert_close(*(torch.autograd.grad(y, z, seed)[0] for y, z in ((got, leaf), (wanted, exact))))
    plain = x.clone()
    assert (function(plain) is plain) == inplace and torch.equal(plain, leaf)


@pytest.mark.parametrize("offsets", [3, torch.tensor([0, 9])], ids=["int", "tensor"])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_dense(interleaved, inplace, offsets):
    assert_same(
        lambda x: apply_rotary_emb(x, *TABLES, interleaved, inplace, offsets),
        lambda x: turn(x, *TABLES, STEPS + torch.as_tensor(offsets)[..., None], interleaved),
        torch.randn(2, 5, 3, 16).bfloat16(),
        inplace,
    )


def test_packed_and_conjugate():
    x, cu, offsets = (
        torch.randn(6, 2, 12),
        torch.tensor([0, 2, 2, 6]).int(),
        torch.tensor([1, 9, 4]),
    )
    turned = apply_rotary(x, *TABLES, offsets, cu, 4)
    assert_close(turned, turn(x, *TABLES, torch.tensor([1, 2, 4, 5, 6, 7]), False))
    assert_close(apply_rotary(turned, *TABLES, offsets, cu, 4, conjugate=True), x)


def test_plain_form():
    x = torch.randn(2, 20, 3, 16)
    assert_close(apply_rotary_emb_torch(x, *TABLES, True), turn(x, *TABLES, torch.arange(20), True))


def test_stacked_forms():
    def turning(heads):
        return lambda x: torch.cat(
            (turn(x[:, :, :heads], *TABLES, STEPS + 2, False), x[:, :, heads:]), 2
        )

    x = torch.randn(2, 5, 6, 16)
    grouped = {"seqlen_offsets": 2, "num_heads_q": 4}
    assert_same(lambda x: apply_rotary_emb_qkv_(x, *TABLES, **grouped), turning(5), x, True)
    for function, count, heads in ((apply_rotary_emb_qkv_, 3, 4), (apply_rotary_emb_kv_, 2, 3)):
        assert_same(
            lambda x, f=function: f(x, *TABLES, seqlen_offsets=2),
            lambda x, n=heads: turning(n)(x.flatten(2, 3)).view_as(x),
            x.unflatten(2, (count, -1)),
            inplace=True,
        )


def test_module_makes_fp32_angles_and_grows_its_tables():
    module, qkv = RotaryEmbedding(8, base=100).bfloat16(), torch.randn(1, 5, 3, 2, 16)
    angles = torch.arange(905.0)[:, None] * 100 ** -(torch.arange(4) / 4)
    for offset in (0, 900):
        wanted = turn(qkv[:, :, 1], angles.cos(), angles.sin(), STEPS + offset, False)
        got = module(qkv.clone(), seqlen_offset=offset)[:, :, 1]
        torch.testing.assert_close(got.double(), wanted, atol=1e-3, rtol=0)
    assert module._cos_cached.shape == (905, 4) and not module.state_dict()


def test_xpos_scores_depend_on_distance_alone():
    rows = torch.ones(1, 9, 1, 8)
    results = [
        RotaryEmbedding(8, scale_base=base)(rows.clone(), torch.stack((rows, rows), 2))
        for base in (4, None)
    ]
    decayed, plain = (q[0, :, 0] @ kv[0, :, 0, 0].T for q, kv in results)
    torch.testing.assert_close(decayed[1:, 1:], decayed[:-1, :-1])
    assert decayed[0, 0] == pytest.approx(8) and decayed[1, 0] < plain[1, 0]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("cover 20 positions, but 21", lambda x: apply_rotary(x, *TABLES, 16)),
        ("at most 4", lambda x: apply_rotary(x[..., :8], *TABLES)),
        ("x must have shape", lambda x: apply_rotary(x[0], *TABLES)),
        ("pass max_seqlen", lambda x: RotaryEmbedding(8)(x, seqlen_offset=torch.tensor([1]))),
    ],
)
def test_bad_argument(message, call):
    with pytest.raises(RuntimeError, match=message):
        call(torch.zeros(1, 5, 1, 16))
