"""Runs the installed flash_attn forward and backward, beside PyTorch's attention."""

import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import flash_attn

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
ON_GPU = torch.cuda.is_available()
SHAPE = (4, 4096, 16, 64) if ON_GPU else (1, 512, 4, 64)  # batch, length, heads, head size
REPEATS = 10


def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return flash_attn.flash_attn_func(q, k, v, causal=True)


def pytorch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def both_passes(attention: Attention, tensors: Tensor) -> list[Tensor]:
    """out, dq, dk and dv, from q, k, v and dout."""
    inputs = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    out = attention(*inputs)
    return [out, *torch.autograd.grad(out, inputs, tensors[3])]


def largest_error(attention: Attention, tensors: Tensor) -> float:
    sample = tensors[:, :1, :, :2]  # the float64 reference needs quadratic memory
    pairs = zip(both_passes(attention, sample), both_passes(pytorch, sample.double()), strict=True)
    return max((actual - expected).abs().max().item() for actual, expected in pairs)


def milliseconds(attention: Attention, tensors: Tensor) -> float:
    both_passes(attention, tensors)[-1].sum().item()  # warms up, and waits for the GPU
    start = time.perf_counter()
    for _ in range(REPEATS):
        results = both_passes(attention, tensors)
    results[-1].sum().item()
    return (time.perf_counter() - start) * 1000 / REPEATS


def main() -> None:
    torch.manual_seed(0)
    old_gpu = ON_GPU and not torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.float16 if old_gpu else torch.bfloat16
    tensors = torch.randn(4, *SHAPE, dtype=dtype, device="cuda" if ON_GPU else "cpu")
    with flash_attn.record_kernels() as kernels:
        both_passes(ours, tensors)
    print(f"\ndevice:  {torch.cuda.get_device_name() if ON_GPU else 'the CPU, as there is no GPU'}")
    print("backend:", ", ".join(f"{kernel.family} ({kernel.direction})" for kernel in kernels))
    print(f"causal attention, forward and backward, {dtype}, shape {SHAPE}")
    for name, attention in (("flash_attn", ours), ("PyTorch", pytorch)):
        error, duration = largest_error(attention, tensors), milliseconds(attention, tensors)
        print(f"  {name:11} {duration:8.2f} ms   error against float64 {error:.1e}")


if __name__ == "__main__":
    main()
