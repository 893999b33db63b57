import pytest
import torch

from flash_attn.bert_padding import (
    index_first_axis_residual,
    pad_input,
    unpad_input,
    unpad_input_for_concatenated_sequences,
)

STATES = torch.arange(1.0, 13).view(3, 4, 1)
MASK = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_round_trip(dtype):
    states = STATES.clone().requires_grad_()
    packed, indices, cu_seqlens, longest, used = unpad_input(states, MASK.to(dtype))
    assert packed.flatten().tolist() == [1, 2, 10, 11, 12] and indices.tolist() == [0, 1, 9, 10, 11]
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 2, 2, 5], 3, [2, 0, 3])
    assert cu_seqlens.dtype == used.dtype == torch.int32 and type(longest) is int
    padded = pad_input(packed, indices, 3, 4)
    assert torch.equal(padded, STATES * MASK[..., None])
    assert torch.equal(torch.autograd.grad(padded, states, STATES)[0], padded)


def test_unused_tokens_get_rows_but_do_not_count():
    unused = torch.tensor([[0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]])
    _, _, cu_seqlens, longest, used = unpad_input(STATES, MASK, unused)
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 4, 5, 8], 4, [2, 0, 3])


def test_concatenated_sequences():
    lengths = torch.tensor([[1, 2, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
    packed, _, cu_seqlens, longest = unpad_input_for_concatenated_sequences(STATES, lengths)
    assert packed.flatten().tolist() == [1, 2, 3, 9, 10, 11, 12]
    assert (cu_seqlens.tolist(), longest) == ([0, 1, 3, 7], 4)
    assert unpad_input_for_concatenated_sequences(STATES, 0 * lengths)[3] == 0


def test_rows_with_their_source():
    states = STATES.clone().requires_grad_()
    rows, source = index_first_axis_residual(states, torch.tensor([2, 0]))
    assert torch.equal(rows, STATES[[2, 0]]) and torch.equal(source, STATES)
    (rows.sum() + 10 * source.sum()).backward()
    assert states.grad[:, 0, 0].tolist() == [11, 10, 11]
