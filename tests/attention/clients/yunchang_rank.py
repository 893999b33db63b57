"""One rank of yunchang's ring and Ulysses attention, against the definition. Run by torchrun."""

import sys

import torch
import torch.distributed as dist

from tests.attention.clients.loading import CLIENTS
from tests.attention.definition import assert_close, attention

sys.path.append(str(CLIENTS))

import yunchang
from yunchang.kernels import AttnType

dist.init_process_group("gloo")
rank = dist.get_rank()
yunchang.set_seq_parallel_pg(2, 2, rank, 4)


def compare(layout, kind, causal):
    def share(x):
        return yunchang.EXTRACT_FUNC_DICT[layout](x, rank, 4, rd=2, ud=2)

    torch.manual_seed(0)
    *qkv, dout = torch.randn(4, 2, 64, 4, 32, dtype=torch.bfloat16)
    local = [share(x).clone().requires_grad_() for x in qkv]
    out = yunchang.LongContextAttention(ring_impl_type=layout, attn_type=kind)(
        *local, causal=causal
    )
    exact = [x.double().requires_grad_() for x in qkv]
    whole = attention(*exact, causal=causal)[0]
    got = out, *torch.autograd.grad(out, local, share(dout))
    for ours, wanted in zip(got, (whole, *torch.autograd.grad(whole, exact, dout)), strict=True):
        assert_close(ours, share(wanted), f"{layout} {kind}", roundings=2)
    print("agrees\n", end="", flush=True)


compare("basic", AttnType.FA, causal=True)
compare("zigzag", AttnType.FA, causal=True)
compare("basic", AttnType.FA3, causal=False)  # it never passes causal on to FlashAttention-3
dist.destroy_process_group()
