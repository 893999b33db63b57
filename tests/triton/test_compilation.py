"""The kernels, compiled ahead of time for GPUs that need not be here."""

import re

import pytest
import torch

pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget

from flash_attn.backends import triton_trial
from flash_attn.backends.triton import plan
from flash_attn.backends.triton.gpu import Gpu
from flash_attn.core.checks import check
from flash_attn.core.request import Backprop
from flash_attn.dispatch import execute
from tests.triton.cases import cache, choosing, dense, fp8_cache, ints, latent, masked, packed

KB = 1024
# The compiler's backend and architecture, wave size, shared memory, and matrix instruction.
GPUS = {
    "gfx90a": ("hip", "gfx90a", 64, 64 * KB, r"v_mfma_f32_"),
    "gfx942": ("hip", "gfx942", 64, 64 * KB, r"v_mfma_f32_"),
    "gfx1100": ("hip", "gfx1100", 32, 64 * KB, r"v_wmma_f32_"),
    "gfx1201": ("hip", "gfx1201", 32, 64 * KB, r"v_wmma_f32_"),
    "sm_75": ("cuda", 75, 32, 64 * KB, r"fma\.rn\.f32"),  # Triton leaves its tensor cores unused
    "sm_86": ("cuda", 86, 32, 99 * KB, r"mma\.sync"),
    "sm_90": ("cuda", 90, 32, 227 * KB, r"wgmma\.mma_async|mma\.sync"),
    "sm_100": ("cuda", 100, 32, 227 * KB, r"tcgen05\.mma"),
}
TENSOR_MEMORY_COLUMNS = 512  # of sm_100
MULTIPLYING = {"forward", "backward_queries", "backward_keys"}
NARROW_LOAD = r"global_load_(ushort|short|u16|d16)|ld\.global\.[bu]16"  # where alignment was lost


def gpu_named(name):
    backend, architecture, wave_size, shared_memory, _ = GPUS[name]
    return Gpu(GPUTarget(backend, architecture, wave_size), shared_memory, processors=100)


def variants(request, gpu):
    """Those of the forward pass, and of the backward pass if the request can have one."""
    sizes = check(request)
    out, lse = execute.new_out(request, sizes), execute.new_lse(request, sizes)
    launches = [*plan.forward_launches(request, sizes, out, lse, gpu)]
    if request.k_new is None:
        backprop = Backprop(out, lse, out, None, request.q, request.k, request.v)
        backprop.dbias, backprop.dqv = request.bias, request.qv
        if plan.scatters(request):
            backprop.dk, backprop.dv = request.k.float(), request.v.float()
        launches += plan.backward_launches(request, sizes, backprop, lse, gpu)
    return {launch.variant() for launch in launches}


def check_compiled(name, *requests):
    """Returns the names of the kernels."""
    gpu, names = gpu_named(name), set()
    for variant in set().union(*(variants(request, gpu) for request in requests)):
        compiled = variant.compile(gpu)
        names.add(compiled.name)
        assert compiled.metadata.shared <= gpu.shared_memory, compiled.name
        assert (getattr(compiled.metadata, "tmem_size", 0) or 0) <= TENSOR_MEMORY_COLUMNS
        assembly = compiled.asm["amdgcn" if gpu.target.backend == "hip" else "ptx"]
        if compiled.name in MULTIPLYING:
            assert re.search(GPUS[name][-1], assembly), compiled.name
            assert not re.search(NARROW_LOAD, assembly), compiled.name
    return names


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in GPUS if name.startswith("gfx")])
@pytest.mark.parametrize(
    ("dim", "dtype", "every_feature"),
    [(64, torch.float16, True), (128, torch.bfloat16, False), (256, torch.float16, False)],
    ids=["64 with every feature", "128", "256"],
)
def test_amd_kernels_use_matrix_instructions_and_fit(name, dim, dtype, every_feature):
    training, serving, expected = {}, {}, MULTIPLYING | {"append"}
    if every_feature:
        training = {"softcap": 30.0, "dropout": 0.1, "rng_state": torch.tensor([1, 2])}
        serving = {"rotary_dim": 32, "page_table": ints((0,)), "splits": 2}
        expected |= {"rotate_queries", "merge"}
    requests = dense(dim=dim, **training), cache((5,), dim=dim, **serving)
    assert check_compiled(name, *(cast(request, dtype) for request in requests)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gfx942", "gfx1100"])
def test_masks_fp8_caches_and_wide_heads_compile_and_fit(name):
    gpu, bias = gpu_named(name), torch.zeros(20, 37)
    requests = masked((1, 20, 37), 20, 37, dim=128, bias=bias), fp8_cache(), dense(dim=512)
    names = {v.compile(gpu).name for request in requests for v in variants(request, gpu)}
    assert names == MULTIPLYING | {"backward_bias", "append"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gfx942", "sm_86"])
def test_indices_compile_and_fit(name):
    tokens = choosing(latent(dense(heads=64, dim=64, value_dim=512)), dtype=torch.int64)
    blocks = choosing(dense(dim=128), block=(64, 64), deterministic=True)
    assert check_compiled(name, tokens if name == "gfx942" else blocks) <= MULTIPLYING


@pytest.mark.slow
@pytest.mark.parametrize(("name", "has_qv"), [("sm_90", False), ("sm_90", True), ("sm_86", True)])
def test_blocks_of_queries_fit_at_head_size_256(name, has_qv):
    request = choosing(dense(200, 200, dim=256), block=(128, 128))
    names = check_compiled(name, latent(request) if has_qv else request)
    assert names == {"forward", "merge", "backward_queries"}


def cast(request, dtype):
    for field in ("q", "k", "v", "k_new", "v_new"):
        if getattr(request, field) is not None:
            setattr(request, field, getattr(request, field).to(dtype))
    return request


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dim"), [("sm_75", 256), ("sm_86", 64), ("sm_90", 128)])
def test_each_table_of_nvidia_tiles_compiles(name, dim):
    assert check_compiled(name, dense(dim=dim)) == MULTIPLYING


@pytest.mark.slow
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_b200_uses_its_new_tensor_cores_and_fits(dim):
    assert check_compiled("sm_100", cast(dense(300, 300, dim=dim), torch.bfloat16)) == MULTIPLYING


@pytest.mark.slow
def test_stages_are_dropped_until_a_kernel_fits():
    gpu = gpu_named("sm_86")
    variant = next(v for v in variants(dense(), gpu) if v.kernel is plan.forward)
    smaller = gpu._replace(shared_memory=variant.compile(gpu).metadata.shared - 1)
    assert variant.compile(smaller).metadata.num_stages == variant.stages - 1
    with pytest.raises(RuntimeError, match=r"forward kernel needs \d+ bytes of shared memory"):
        variant.compile(gpu._replace(shared_memory=KB))


def test_lengths_masks_and_heads_compile_nothing_new():
    gpu = gpu_named("gfx942")
    first = variants(dense(), gpu)
    for request in (
        dense(32, 1, batch=16, heads=1, dim=64),
        dense(17, 48, heads=16, kv_heads=2, window_right=0),
        dense(window_left=1, window_right=2**63 - 1, chunk=16, sinks=torch.zeros(2), scale=1.0),
        packed((0, 1, 40), (0, 9, 50), seqused_k=ints(1, 1), leftpad_k=ints(0, 0, 0)[1:]),
    ):
        assert variants(request, gpu) == first


def test_a_trial_tells_which_amd_gpus_triton_serves():
    assert triton_trial.obstacle(gpu_named("gfx1100").target) is None
    assert "cannot compile for gfx900" in triton_trial.obstacle(GPUTarget("hip", "gfx900", 64))
