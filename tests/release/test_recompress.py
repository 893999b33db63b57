"""Recompressed GPU code is smaller, and NVIDIA's own tool reads the same code from it."""

import subprocess

import pytest

from flash_attn_dist.build.gpu_code import GpuCode
from flash_attn_dist.release.recompress import recompressed
from tests.stand_in.cubins import cuobjdump

pytestmark = pytest.mark.slow

SOURCE = """__global__ void wave(float* x) {
  _Pragma("unroll") for (int i = 0; i < 50; ++i) x[i] = sinf(x[i] + i);
}"""


def compiled(toolkit, folder):
    """Two fatbins, each with two cubins and PTX."""
    (folder / "wave.cu").write_text(SOURCE)
    targets = ("-arch=compute_80", "-code=sm_80,sm_90,compute_80", "-Xfatbin=-compress-all")
    subprocess.run([toolkit / "bin/nvcc", *targets, "-fatbin", "wave.cu"], cwd=folder, check=True)
    return GpuCode(None, 2 * (folder / "wave.fatbin").read_bytes(), ())


def as_nvidia_reads(code, path):
    path.write_bytes(code.fatbins)
    return cuobjdump("--dump-elf", "--dump-ptx", path)


def test_cuda_12(provided, tmp_path):
    before = compiled(provided("TEST_CUDA_12"), tmp_path)
    after, path = recompressed(before), tmp_path / "code.fatbin"
    assert len(after.fatbins) < 0.95 * len(before.fatbins)
    assert after.offsets == [0, len(after.fatbins) // 2] and after.offsets[1] % 8 == 0
    text = as_nvidia_reads(after, path)
    assert text == as_nvidia_reads(before, path) and text.count(".entry") == 2


def test_cuda_13_is_left_as_it_is(provided, tmp_path):
    code = compiled(provided("TEST_PYPI_NVCC") / "nvidia/cu13", tmp_path)
    assert recompressed(code) == code
