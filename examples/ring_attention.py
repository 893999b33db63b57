"""Ring attention: each rank holds one slice of a sequence, and keys and values travel in a circle.

    torchrun --nproc-per-node 2 examples/ring_attention.py

It uses one GPU for each rank if there are enough, and the CPU otherwise.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flash_attn import flash_attn_func
from flash_attn.flash_attn_interface import _flash_attn_backward

PLAIN: dict[str, Any] = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "window_size_left": -1,
    "window_size_right": -1,
    "softcap": 0.0,
    "alibi_slopes": None,
    "deterministic": False,
}


def pass_on(tensor: Tensor) -> Tensor:
    """Send to the next rank, and return what the previous one sent."""
    rank, size, received = dist.get_rank(), dist.get_world_size(), torch.empty_like(tensor)
    send = dist.P2POp(dist.isend, tensor, (rank + 1) % size)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, (rank - 1) % size)]):
        work.wait()
    return received


class CausalRingAttention(torch.autograd.Function):
    """At step i a rank holds the keys of rank - i: its own, then earlier ones, then hidden ones."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, lse, _ = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
        kv = torch.stack((k, v))
        for step in range(1, dist.get_world_size()):
            kv = pass_on(kv)
            if step <= dist.get_rank():
                part, part_lse, _ = flash_attn_func(q, kv[0], kv[1], return_attn_probs=True)
                share = (part_lse - lse).sigmoid().mT[..., None]
                out, lse = out * (1 - share) + part * share, lse.logaddexp(part_lse)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, out, lse = ctx.saved_tensors
        kv = torch.stack((k, v))
        dq, dkv = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (q, kv))
        part_dq, part_dkv = torch.empty_like(q), torch.empty_like(kv)
        for step in range(dist.get_world_size()):
            if step <= dist.get_rank():
                # Given the merged out and lse, a block yields its own share of each gradient.
                parts = part_dq, part_dkv[0], part_dkv[1]
                _flash_attn_backward(
                    dout, q, kv[0], kv[1], out, lse, *parts, causal=step == 0, **PLAIN
                )
                dq += part_dq
                dkv += part_dkv
            kv, dkv = pass_on(kv), pass_on(dkv)  # the last step brings each gradient home
        return dq.to(q.dtype), dkv[0].to(k.dtype), dkv[1].to(v.dtype)


def main() -> None:
    """Compare the ring's output and gradients with those of one process that sees everything."""
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    inputs = torch.randn(4, 2, 256 * size, 4, 64)
    q, k, v, dout = inputs.to("cuda", torch.bfloat16) if on_gpus else inputs
    qkv = [tensor.requires_grad_() for tensor in (q, k, v)]
    whole = flash_attn_func(q, k, v, causal=True)
    expected = [whole, *torch.autograd.grad(whole, qkv, dout)]

    mine = [tensor.chunk(size, 1)[rank] for tensor in qkv]
    out = CausalRingAttention.apply(*mine)
    results = [out, *torch.autograd.grad(out, mine, dout.chunk(size, 1)[rank])]
    pairs = zip(results, expected, strict=True)
    error = max((got - wanted.chunk(size, 1)[rank]).abs().max().item() for got, wanted in pairs)
    print(f"rank {rank}: out, dq, dk and dv differ from one process's by at most {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
