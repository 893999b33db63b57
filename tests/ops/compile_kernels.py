"""Compiles the kernels that typical calls launch, for a GPU that need not be here.

    python -m tests.ops.compile_kernels cuda 90 32

It prints, for each kernel, its name and how many of its loads and stores are vectors: of 16 bytes,
or of 8 where a wave has 64 lanes.
"""

import re
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from flash_attn.layers.rotary import apply_rotary_emb, apply_rotary_emb_qkv_
from flash_attn.ops import activations
from flash_attn.ops.fused import cross_entropy, norm, rotary
from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from flash_attn.ops.triton.layer_norm import layer_norm_fn, rms_norm_fn

WIDE = r"(?:ld|st)\.global\S*\.v4\.b32|(?:global|buffer)_(?:load|store)_(?:dwordx[24]|b128)"


def compile_only(backend, architecture, wave_size):
    target = GPUTarget(backend, int(architecture) if backend == "cuda" else architecture, wave_size)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    run = JITFunction.run

    def report(kernel, *arguments, **options):
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        assembly = compiled.asm["ptx" if backend == "cuda" else "amdgcn"]
        print(compiled.name, len(re.findall(WIDE, assembly)))
        return compiled

    JITFunction.run = report
    for module in (activations, cross_entropy, norm, rotary):
        module.runs_kernels = lambda *tensors: True


def typical_calls():
    x, other = torch.zeros(2, 16, 4096, dtype=torch.bfloat16, requires_grad=True) * 1
    weight, table, offsets = x[0].detach(), other[:, :64].detach(), torch.tensor([0, 16]).int()
    everything = {"x1": other, "weight1": weight, "bias1": weight, "dropout_p": 0.1}
    results = [
        apply_rotary_emb(x.view(1, 16, 32, 128), table, table),
        apply_rotary_emb(x.view(16, 16, 256), table, table, True, False, offsets[:1], offsets),
        apply_rotary_emb_qkv_(x.view(1, 16, 32, 128), table, table, -table, table, num_heads_q=16),
        activations.swiglu(*x.chunk(2, -1)),
        cross_entropy_loss(x, offsets.repeat(8), label_smoothing=0.1)[0],
        rms_norm_fn(x.view(-1, 128), weight[:128], None),
        layer_norm_fn(x, weight, weight),
        *layer_norm_fn(
            x, weight, weight, x.float(), prenorm=True, return_dropout_mask=True, **everything
        )[:3],
    ]
    torch.autograd.backward(results, [torch.ones_like(result) for result in results])


if __name__ == "__main__":
    compile_only(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    typical_calls()
