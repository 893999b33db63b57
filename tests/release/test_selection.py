import pytest

from flash_attn_dist import RELEASE
from flash_attn_dist.errors import Problem
from flash_attn_dist.machine import Machine
from flash_attn_dist.release.selection import release_url, slimmed, wheels_to_build
from flash_attn_dist.settings import Settings


def test_the_url_comes_from_the_repository_and_is_never_guessed(matrix):
    hosted = {"GITHUB_REPOSITORY": "Some-Lab/Attn"}
    assert release_url(matrix.url, hosted) == f"https://some-lab.github.io/Attn/{RELEASE}"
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


def test_linux_builds_all_but_the_windows_wheels(matrix):
    names = {spec.name for spec in wheels_to_build(matrix, [], Machine())}
    assert names == {spec.name for spec in matrix.wheels if "windows" not in spec.name}


@pytest.mark.parametrize(
    ("only", "machine", "reason"),
    [
        (["cu12-linux-x86-64"], Machine(), "did you mean 'cu12-linux-x86_64'"),
        (["cu12-windows-x86_64"], Machine(), "cannot build cu12-windows-x86_64 on linux"),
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
