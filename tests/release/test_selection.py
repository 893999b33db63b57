import pytest

from flash_attn_dist import RELEASE
from flash_attn_dist.errors import Problem
from flash_attn_dist.machine import Machine
from flash_attn_dist.release.selection import release_url, slimmed, wheels_to_build
from flash_attn_dist.settings import Settings


def test_the_url_comes_from_the_repository_and_is_never_guessed(matrix):
    hosted = {"GITHUB_REPOSITORY": "Some-Lab/Attn"}
    assert (
        release_url(matrix.url, hosted)
        == f"https://github.com/some-lab/Attn/releases/download/v{RELEASE}"
    )
    assert release_url(matrix.url, {}) is None
    assert release_url("https://example.org/{release}/", {}) == f"https://example.org/{RELEASE}"


@pytest.mark.parametrize("url", ["https://a:secret@example.org", "https://example.org/?t=secret"])
def test_no_secret_is_stamped(url):
    with pytest.raises(Problem, match="password or token") as raised:
        release_url(url, {})
    assert "secret" not in str(raised.value)


def test_a_url_without_its_scheme_is_not_taken_for_a_folder():
    with pytest.raises(Problem, match="begin it with https://"):
        release_url("example.org/flash-attn", {})


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_one_linux_machine_builds_every_wheel(matrix, arch):
    assert wheels_to_build(matrix, [], Machine(arch=arch)) == list(matrix.wheels)


@pytest.mark.parametrize(
    ("only", "machine", "reason"),
    [
        (["cu12-linux-x86-64"], Machine(), "did you mean 'cu12-linux-x86_64'"),
        (["cu12-windows-x86_64"], Machine("darwin"), "cannot build cu12-windows-x86_64 on darwin"),
        ([], Machine(system="win32"), "cannot build cu12-linux-x86_64 on win32"),
    ],
)
def test_what_cannot_be_built_is_refused(matrix, only, machine, reason):
    with pytest.raises(Problem, match=reason):
        wheels_to_build(matrix, only, machine)


def test_only_our_own_settings_make_a_wheel_slim(matrix):
    spec = matrix.wheel("cu12-linux-x86_64")
    assert slimmed(spec, Machine(), Settings({"TORCH_CUDA_ARCH_LIST": "8.6"})) == spec
    ours = Settings({"FLASH_ATTN_CUDA_ARCHS": "9.0", "FLASH_ATTENTION_DISABLE_FP16": "1"})
    slim = slimmed(spec, Machine(), ours)
    assert (slim.archs, slim.disable) == ((90,), {"FP16"})
