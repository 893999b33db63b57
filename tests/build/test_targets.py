"""From FLASH_ATTN_CUDA_ARCHS and the GPUs present to gencode flags."""

import random

import pytest

from flash_attn_dist.build.report import as_json
from flash_attn_dist.build.spec import make_spec
from flash_attn_dist.build.targets import FIRST_NVCC
from flash_attn_dist.errors import Problem
from flash_attn_dist.kernels import HOPPER, PDL, PORTABLE, TURING
from flash_attn_dist.machine import Gpu
from flash_attn_dist.settings import Settings
from tests.build.fakes import A100, H100, RELEASES, RTX_5090, T4, machine, toolkit
from tests.build.planning import plan_for


@pytest.mark.parametrize(
    ("text", "cubins"),
    [
        ("80;90", (80, 90)),
        ("8.0 8.6", (80, 86)),
        ("80,90", (80, 90)),
        (' "80; 90;" ', (80, 90)),
        ("'8.0' '9.0a'", (80, 90)),
        ("\u201c8.9\u201d", (89,)),
        ("[80, 90]", (80, 90)),
        ("sm_90a", (90,)),
        ("SM90;compute_80;90-real", (80, 90)),
        ("12.0+PTX", (120,)),
        ("8.6 +ptx", (86,)),
        ("100f;120a", (100, 120)),
        ("Ampere;Hopper", (80, 86, 90)),
        ("native;80", (80, 90)),
        ("90;90;9.0", (90,)),
    ],
)
def test_lists_as_people_type_them(text, cubins):
    assert plan_for(host=machine(H100), archs=text).gencode.cubins == cubins


@pytest.mark.parametrize("word", ["9", "12", "H100", "9.0b", "gfx1100", "8.0-9.0", "900", "9,0"])
def test_what_is_not_a_target_is_an_error(word):
    with pytest.raises(Problem, match=r"FLASH_ATTN_CUDA_ARCHS holds .* not a GPU target"):
        plan_for(archs=word)


def test_a_capability_that_never_existed_is_not_rounded_down():
    with pytest.raises(Problem, match="knows no sm_85"):
        plan_for(archs="85")


def test_native_needs_a_gpu():
    with pytest.raises(Problem, match="shows no NVIDIA GPU"):
        plan_for(archs="native")


def test_gencode_of_each_kind_of_code():
    gencode = plan_for(archs="80;90").gencode
    ampere = ["arch=compute_80,code=sm_80", "arch=compute_80,code=compute_80"]
    assert set(gencode.values(PORTABLE)) == {*ampere, "arch=compute_80,code=sm_90"}
    assert set(gencode.values(PDL)) == {*ampere, "arch=compute_90,code=sm_90"}
    assert "arch=compute_90,code=compute_90" in plan_for(archs="90").gencode.values(PDL)
    assert gencode.values(HOPPER) == ["arch=compute_90a,code=sm_90a"]


def test_the_default_is_the_gpus_present():
    plan = plan_for(host=machine(A100, RTX_5090, A100))
    assert plan.gencode.cubin_names == ("80", "120")
    assert not any(unit.code is HOPPER for unit in plan.units)


def test_only_the_defaults_of_a_machine_without_a_gpu_are_skipped():
    plan = as_json(plan_for("12.6"))
    assert plan["skipped"] == ["sm_100", "sm_120"]
    assert "skipped sm_120: a default, and sm_120 needs 12.8 or later" in plan["notes"]


@pytest.mark.parametrize("asked", [{"archs": "80;120"}, {"host": machine(RTX_5090)}])
def test_a_requested_or_present_gpu_is_never_skipped(asked):
    with pytest.raises(Problem, match=r"sm_120 needs 12\.8 or later"):
        plan_for("12.6", **asked)


def test_a_build_for_sm_75_has_only_turing_kernels_and_serves_no_later_gpu():
    plan = plan_for(archs="75")
    assert {unit.name.partition("_")[0] for unit in plan.units} == {"turing", "support"}
    assert (plan.gencode.cubin_names, plan.gencode.ptx) == (("75",), None)
    assert plan_for(archs="75;80").gencode.ptx == 80


def test_turing_kernels_have_cubins_only_where_they_serve_or_are_checked():
    codes = [
        value.partition("code=")[2]
        for value in plan_for(archs="75;80;90;120").gencode.values(TURING)
    ]
    assert codes == ["sm_75", "sm_90", "compute_75"]


def test_old_entries_are_noted_and_skipped():
    plan = as_json(plan_for(TORCH_CUDA_ARCH_LIST="5.2 7.0 7.5 8.0 9.0+PTX"))
    assert plan["skipped"] == ["sm_52", "sm_70"]


def test_only_old_entries_on_a_new_gpu_are_an_error():
    with pytest.raises(Problem, match="H100"):
        plan_for(host=machine(H100), TORCH_CUDA_ARCH_LIST="7.0")


@pytest.mark.parametrize(
    ("release", "archs", "cubin"),
    [("12.9", "110", 101), ("13.0", "10.1", 110), ("12.8", "121", 120)],
)
def test_another_name_or_a_compatible_cubin_is_used_and_noted(release, archs, cubin):
    plan = plan_for(release, archs=archs)
    assert plan.gencode.cubins == (cubin,)
    assert any(f"runs the sm_{cubin} cubin" in note for note in plan.notes)


def test_a_gpu_here_that_the_list_leaves_out_is_noted():
    assert any(
        "will not run here" in n and "A100" in n
        for n in plan_for("13.0", machine(A100), "90").notes
    )


def test_a_platform_tag_makes_the_local_gpu_and_driver_irrelevant():
    host = machine(A100, driver="535.1")
    plan = plan_for("13.0", host, FLASH_ATTN_PLATFORM_TAG="manylinux_2_28_aarch64")
    assert plan.gencode.cubins == (75, 80, 87, 90, 100, 110, 120)


def test_every_requested_target_gets_a_cubin_or_an_error():
    rng = random.Random(0)
    for _ in range(300):
        release, targets = rng.choice(RELEASES), rng.sample(sorted(FIRST_NVCC), rng.randint(1, 4))
        try:
            plan = plan_for(release, archs=";".join(map(str, targets)))
        except Problem:
            assert any(FIRST_NVCC[sm] > toolkit(release).release for sm in targets)
            continue
        assert set(plan.gencode.cubins) <= toolkit(release).targets
        assert all(map(plan.record("", "").code.has_cubin_for, targets))
        assert not plan.skipped


AMD = machine(amd_gpus=("gfx1100",))


@pytest.mark.parametrize(
    ("host", "environ", "pure"),
    [
        (AMD, {}, True),
        (AMD, {"TORCH_CUDA_ARCH_LIST": "8.0"}, True),
        (AMD, {"BUILD_TARGET": "cuda"}, False),
        (AMD, {"FLASH_ATTN_CUDA_ARCHS": "90"}, False),
        (machine(H100, amd_gpus=("gfx1036",)), {}, False),
        (machine(H100), {"BUILD_TARGET": "ROCm"}, True),
        (machine(), {"FLASH_ATTENTION_TRITON_AMD_ENABLE": "TRUE"}, True),
        (machine(Gpu("V100", 70)), {}, True),
        (machine(T4), {}, False),
        (machine(T4, Gpu("L4", 89)), {}, False),
        (machine(system="darwin"), {}, True),
    ],
)
def test_which_machines_need_no_library(host, environ, pure):
    assert bool(make_spec(host, Settings(environ)).pure) is pure


@pytest.mark.parametrize("name", ["GPU_ARCHS", "PYTORCH_ROCM_ARCH"])
@pytest.mark.parametrize(
    ("host", "value", "environ", "pure"),
    [
        (machine(), "gfx90a;gfx942", {}, True),
        (machine(), '"GFX942:xnack- gfx1100"', {}, True),
        (machine(), "gfx942", {"FLASH_ATTN_CUDA_ARCHS": "90"}, False),
        (machine(), "gfx942", {"TORCH_CUDA_ARCH_LIST": "9.0"}, False),
        (machine(), "gfx942", {"BUILD_TARGET": "cuda"}, False),
        (machine(H100), "gfx942", {}, False),
        (machine(), "80;90", {}, False),
        (machine(), "", {}, False),
    ],
)
def test_an_amd_image_built_without_a_gpu(name, host, value, environ, pure):
    assert (name in make_spec(host, Settings({name: value, **environ})).pure) is pure
