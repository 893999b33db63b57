"""One rank of ring-flash-attn's own functions, checked against the definition. Run by torchrun."""

import sys
import types

import torch
import torch.distributed as dist

from tests.attention.definition import assert_close, packed_attention, rows_of

# Its optional adapter imports a name that transformers 5 no longer has.
adapters = sys.modules["ring_flash_attn.adapters"] = types.ModuleType("adapters")
adapters.substitute_hf_flash_attn = adapters.update_ring_flash_attn_params = None

import ring_flash_attn as ring  # noqa: E402

dist.init_process_group("gloo")
rank = dist.get_rank()


def halves(rows):
    return rows.chunk(2)[rank]


def zigzag(rows):
    return torch.cat([rows.chunk(4)[rank], rows.chunk(4)[3 - rank]])


def stripes(rows):
    return rows[rank::2]


def compare(function, share, lengths):
    torch.manual_seed(0)
    *qkv, dout = torch.randn(4, sum(lengths), 2, 32, dtype=torch.bfloat16)
    mine = torch.cat([share(rows) for rows in torch.arange(sum(lengths)).split(lengths)])
    local = [tensor[mine].requires_grad_() for tensor in qkv]
    if len(lengths) == 1:
        out = function(*(tensor[None] for tensor in local), causal=True)[0]
    else:
        cu_seqlens = torch.tensor([0, *lengths]).cumsum(0).int() // 2
        out = function(*local, cu_seqlens, max(lengths) // 2, causal=True)
    exact = [tensor.double().requires_grad_() for tensor in qkv]
    whole = packed_attention(*exact, rows_of(lengths), rows_of(lengths), causal=True)[0]
    got = out, *torch.autograd.grad(out, local, dout[mine])
    for ours, wanted in zip(got, (whole, *torch.autograd.grad(whole, exact, dout)), strict=True):
        assert_close(ours, wanted[mine], function.__name__)
    print(f"{function.__name__} agrees\n", end="", flush=True)


compare(ring.ring_flash_attn_func, halves, [96])
compare(ring.zigzag_ring_flash_attn_func, zigzag, [96])
compare(ring.stripe_flash_attn_func, stripes, [96])
compare(ring.ring_flash_attn_varlen_func, halves, [24, 72])
compare(ring.zigzag_ring_flash_attn_varlen_func, zigzag, [24, 72])
dist.destroy_process_group()
