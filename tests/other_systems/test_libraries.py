"""Libraries for other systems, around the GPU code of the Linux one."""

import pytest

from flash_attn_dist.build.gpu_code import FATBINS_FILE
from tests.stand_in.builds import build
from tests.stand_in.calls import make_call
from tests.stand_in.gpus import GPUS
from tests.stand_in.harness import Programs

pytestmark = pytest.mark.slow


@pytest.fixture(params=["arm", "windows"])
def system(request):
    return request.getfixturevalue(request.param)


def test_it_launches_what_the_linux_library_does(system, full, full_build, tmp_path):
    build("--out", tmp_path, **system.settings(full_build))
    programs = Programs.build(
        tmp_path,
        system.cxx,
        windows=system.tag.startswith("win"),
        emulator=system.emulator,
        environ=system.environ,
    )
    calls = [make_call(seed) for seed in range(2000)]
    for gpu in (GPUS["H100"], GPUS["RTX4090"]):
        script = full.lines(gpu, calls, any_cubin=True)
        outcomes = full.parse(calls, programs.run(tmp_path / system.library_name, script))
        for ours, linux in zip(outcomes, full.run(gpu, calls, any_cubin=True), strict=True):
            assert ours == linux, ours.call.name
        assert sum(len(outcome.launches) for outcome in outcomes) > len(calls)


def test_it_holds_the_same_gpu_code_and_is_the_same_from_any_folder(system, slim_build, tmp_path):
    usual, odd = tmp_path / "usual", tmp_path / "another $ é"
    build("--out", usual, **system.settings(slim_build))
    build("--out", odd, **system.settings(slim_build), FLASH_ATTN_CACHE_DIR=str(odd))
    library = (usual / system.library_name).read_bytes()
    assert library == (odd / system.library_name).read_bytes()

    fatbins = (slim_build.gpu_code / FATBINS_FILE).read_bytes()
    start = library.index(fatbins[:16])
    changes = {(a, b) for a, b in zip(fatbins, library[start:], strict=False) if a != b}
    # Only the byte that names an entry's host: 0x10 is Linux, and 0x40 Windows.
    assert {a ^ b for a, b in changes} == ({0x50} if system.tag.startswith("win") else set())
