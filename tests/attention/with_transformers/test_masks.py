"""Seeded masks of every kind that transformers makes, against its own `eager_mask`."""

import random
from types import SimpleNamespace

import pytest
import torch

import flash_attn
from tests.attention.definition import assert_close, assert_gradient_close, attention

masking = pytest.importorskip("transformers.masking_utils")
pytestmark = [pytest.mark.beyond_turing, pytest.mark.leaves_hopper]

KINDS = ["causal", "window", "chunks", "full", "two-sided window", "images"]
PADDINGS = ["none", "ones", "left", "right", "both", "holes", "empty row"]


@pytest.fixture
def ours():
    from transformers import AttentionInterface

    name = flash_attn.register_with_transformers()
    return SimpleNamespace(
        mask=masking.AttentionMaskInterface()[name], attention=AttentionInterface()[name]
    )


def padding_of(kind, batch, length, rng):
    if kind == "none":
        return None
    keep = torch.ones(batch, length, dtype=torch.bool)
    for row in keep[1:]:
        if kind in ("left", "both"):
            row[: rng.randrange(length // 2 + 1)] = False
        if kind in ("right", "both"):
            row[length - rng.randrange(length // 2 + 1) :] = False
        if kind == "holes":
            row[rng.randrange(length)] = False
    if kind == "empty row":
        keep[-1] = False
    return keep


def draw(seed, device, kinds=KINDS, paddings=PADDINGS):
    """The arguments of a mask function."""
    rng, batch = random.Random(seed), 3
    kind, queries = rng.choice(kinds), rng.choice([1, 5, 70, 150])
    past = rng.choice([0, 0, 90])
    forgotten, room = rng.choice([(0, 0), (0, 0), (0, 20), (past // 3, 0)])
    keep = padding_of(rng.choice(paddings), batch, past + queries, rng)
    keep = None if keep is None else keep.to(device)
    left = torch.zeros(batch, dtype=torch.long, device=device)
    left = left if keep is None else (keep.cumsum(1) == 0).sum(1)
    images = (torch.arange(past + queries + room, device=device) // 8 % 3 - 1).expand(batch, -1)
    function = {
        "causal": masking.causal_mask_function,
        "window": masking.sliding_window_causal_mask_function(rng.choice([1, 17])),
        "chunks": masking.chunked_causal_mask_function(32, left),
        "full": masking.bidirectional_mask_function,
        "two-sided window": masking.sliding_window_bidirectional_mask_function(9),
        "images": masking.or_masks(masking.causal_mask_function, masking.blockwise_overlay(images)),
    }[kind]
    if not past and not room and keep is None and rng.random() < 0.7:
        documents = torch.tensor([[rng.random() < 0.05 for _ in range(queries)] for _ in left])
        packed = masking.packed_sequence_mask_function(documents.cumsum(1).to(device))
        function = masking.and_masks(function, packed)
    return {
        "batch_size": batch,
        "q_length": queries,
        "kv_length": past + queries + room - forgotten,
        "q_offset": torch.tensor(past, device=device) if room and rng.random() < 0.7 else past,
        "kv_offset": forgotten,
        "mask_function": function,
        "attention_mask": keep,
        "allow_is_causal_skip": rng.random() < 0.6,
        "dtype": torch.bfloat16,
        "device": device,
    }


def test_a_mask_acts_as_that_of_eager_attention(ours):
    for seed in range(1000):
        given = draw(seed, "cpu")
        assert torch.equal(ours.mask(**given) + 0, masking.eager_mask(**given)), seed


def test_attention_sees_what_eager_attention_does(ours, on):
    """Also from the rows of the padding, whose results some models use."""
    for seed in range(120):
        given = draw(seed, on.device)
        shapes = [(3, given["q_length"], 4, 64), *[(3, given["kv_length"], 2, 64)] * 2]
        qkv = [on.randn(*shape).requires_grad_() for shape in shapes]
        exact = [x.detach().double().requires_grad_() for x in qkv]
        mask = ours.mask(**given)
        out, _ = ours.attention(torch.nn.Module(), *(x.transpose(1, 2) for x in qkv), mask)
        wanted, _ = attention(*exact, attn_bias=masking.eager_mask(**given) == 0)
        assert_close(out, wanted, f"out of {seed}, {mask}")
        dout = torch.randn_like(out)
        out.backward(dout), wanted.backward(dout.double())
        if exact[0].grad.norm() > 1e-6:  # a query that sees one key has none
            for name, got, right in zip("qkv", qkv, exact, strict=True):
                assert_gradient_close(got.grad, right.grad, f"{name} of {seed}, {mask}")


@pytest.mark.parametrize("form", ["left", "right", "documents", "offsets"])
def test_later_layers_and_steps_repeat_the_first(ours, on, form):
    """Each call has a mask of its own, with other lengths."""
    for seed, (trains, scale) in enumerate([(True, 0.1)] * 5 + [(False, 0.1)] * 3 + [(True, 0.2)]):
        function, options = masking.sliding_window_causal_mask_function(30), {}
        given = {"batch_size": 3, "q_length": 70, "kv_length": 70, "device": on.device}
        if form in ("left", "right"):
            given["attention_mask"] = padding_of(form, 3, 70, random.Random(seed)).to(on.device)
        mask = ours.mask(**given, mask_function=function)
        if form in ("documents", "offsets"):
            documents = (torch.arange(70, device=on.device) > 20 + seed).long().expand(3, -1)
            function = masking.and_masks(function, masking.packed_sequence_mask_function(documents))
            packed = ours.mask(**given, mask_function=function)
            if form == "documents":
                mask = packed
            else:
                options = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), packed.offsets)
        given["mask_function"] = function
        qkv = [x.requires_grad_(trains) for x in on.randn(3, 3, 70, 2, 64)]
        exact = [x.detach().double().requires_grad_() for x in qkv]
        out, _ = ours.attention(
            torch.nn.Module(), *(x.transpose(1, 2) for x in qkv), mask, 0.0, scale, **options
        )
        wanted, _ = attention(
            *exact, softmax_scale=scale, attn_bias=masking.eager_mask(**given) == 0
        )
        assert_close(out, wanted)
        if trains:
            dout = torch.randn_like(out)
            out.backward(dout), wanted.backward(dout.double())
            for name, got, right in zip("qkv", qkv, exact, strict=True):
                assert_gradient_close(got.grad, right.grad, name)


def test_padding_windows_and_documents_need_no_quadratic_mask(ours):
    for seed in range(300):
        given = draw(seed, "cpu", ["causal", "window", "full"])
        mask = ours.mask(**given)
        assert mask.keep is None or mask.keep.shape[2] == 1, seed


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["causal", "window", "full", "two-sided window"])
def test_padding_on_one_side_needs_only_lengths(ours, kind, side):
    draws = (draw(seed, "cpu", [kind], [side]) for seed in range(40))
    for given in (given for given in draws if given["q_length"] == given["kv_length"]):
        assert ours.mask(**given | {"allow_is_causal_skip": True}).keep is None


def test_an_older_release_gives_the_queries_positions(ours):
    for seed in range(200):
        given = draw(seed, "cpu", ["causal", "window"])
        older = {name: x for name, x in given.items() if name not in ("q_length", "q_offset")}
        mask = ours.mask(
            **older, cache_position=torch.arange(given["q_length"]) + given["q_offset"]
        )
        assert torch.equal(mask + 0, masking.eager_mask(**given)), seed


def causal_mask(ours):
    return ours.mask(batch_size=1, q_length=4, kv_length=4, dtype=torch.float32)


def hide_first_key(mask):
    mask[..., 1:, 0] = -torch.inf


@pytest.mark.parametrize(
    "change",
    [
        hide_first_key,
        lambda mask: hide_first_key(mask.detach()),
        lambda mask: mask.add_(torch.tensor([-1e4, 0, 0, 0])),
    ],
    ids=["a view", "an alias", "in place"],
)
def test_a_model_may_write_to_its_mask(ours, change):
    mask, x = causal_mask(ours), torch.randn(1, 1, 4, 16)
    change(mask)
    out, _ = ours.attention(torch.nn.Module(), x, x, x, mask)
    torch.testing.assert_close(out[0, 1, 0], x[0, 0, 1])


def test_a_mask_stays_a_description_where_it_is_only_passed_on(ours):
    mask = causal_mask(ours)
    assert (mask + 1).shape == mask.shape
    for passed in (mask.contiguous(), mask.detach(), mask.to("meta"), mask.to(mask.dtype)):
        assert passed.is_described


@pytest.mark.parametrize("name", ["block_indices", "some_new_selection"])
def test_an_unknown_tensor_is_refused(ours, name):
    x = torch.randn(1, 1, 4, 16)
    with pytest.raises(RuntimeError, match=f"(?s)passes {name} to attention.*eager"):
        ours.attention(torch.nn.Module(), x, x, x, None, **{name: x})
    ours.attention(torch.nn.Module(), x, x, x, None, **{name: None}, num_items_in_batch=x)


def test_chosen_keys_join_the_mask(ours):
    x, chosen = torch.randn(1, 1, 4, 16), torch.tensor([[[0, 3], [0, -1], [2, 9], [1, 1]]])
    out, _ = ours.attention(torch.nn.Module(), x, x, x, causal_mask(ours), indices=chosen)
    torch.testing.assert_close(out[0, :, 0], x[0, 0, [0, 0, 2, 1]])
