"""A release that would take something from its users on an upgrade."""

import pytest

from flash_attn_dist.site.publish import publish, yank
from tests.site.conftest import snapshot
from tests.site.releases import HERE, WHEELS, make_release

FULL = {"cubins": ("75", "80", "90", "100", "120", "90a"), "versions": ["2.8.2"]}
LINUX, WINDOWS, ROCM = WHEELS[:2], WHEELS[2:4], WHEELS[4:]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"cubins": ("80", "90", "90a")}, "cu12: the targets sm_75, sm_100, sm_120\n"),
        ({"cubins": ("75", "86", "90", "100", "120")}, "the targets sm_80, sm_90a\n"),
        ({"ptx": None}, "the PTX that later GPUs run"),
        ({"disabled": ("BACKWARD", "FP16")}, "the features BACKWARD, FP16"),
        ({"wheels": LINUX + ROCM}, "Windows: the cu12 wheel, and there is no other"),
        ({"wheels": LINUX + WINDOWS}, "AMD GPUs: the rocm wheel"),
        ({"wheels": WHEELS[1:]}, "the cu12 wheel, and so drivers 525 to 579"),
        ({"wheels": WHEELS[:1] + WHEELS[2:]}, ": the cu13 wheel\n"),
        ({"wheels": ((HERE.replace("2_28", "2_34"), 12), *WHEELS[1:])}, f"that {HERE} serves"),
        ({"wheels": ((HERE[4:].replace("_2_28", ""), 12), *WHEELS[1:])}, f"that {HERE} serves"),
        ({"versions": []}, "pins of the versions 2.8.2"),
    ],
)
def test_a_loss_is_named_and_refused_unless_it_is_allowed(
    published, tmp_path, command, change, named
):
    site = published("0.1.0", **FULL)
    make_release(tmp_path / "slim", "0.2.0", **FULL | change)
    before = snapshot(site)
    assert named in command("publish", tmp_path / "slim", "--site", site, fails=True)
    assert snapshot(site) == before
    command("publish", tmp_path / "slim", "--site", site, "--allow-loss")
    assert "0.2.0" in (site / "links.html").read_text()


def test_a_gain_or_an_older_number_is_no_loss(published):
    published("0.2.0", **FULL | {"cubins": ("86",), "disabled": ("FP8",), "wheels": LINUX})
    published("0.3.0", **FULL)
    assert (published("0.1.0", wheels=ROCM) / "0.1.0").exists()


def test_thor_needs_its_cubin_only_from_cuda_13(published, tmp_path, command):
    site = published("0.1.0", **FULL | {"cubins": ("80", "110")})
    make_release(tmp_path / "slim", "0.2.0", **FULL)
    refusal = command("publish", tmp_path / "slim", "--site", site, fails=True)
    assert "cu13: the targets sm_110" in refusal and "cu12" not in refusal


def test_the_comparison_is_with_what_users_get(published, tmp_path, command):
    site = published("0.1.0", **FULL)
    for number in ("0.2.0", "0.2.1"):
        make_release(tmp_path / number, number, **FULL | {"wheels": LINUX})
    publish(tmp_path / "0.2.0", site, loss="any")
    yank("0.2.0", site, "a trial")
    assert "from release 0.1.0" in command(
        "publish", tmp_path / "0.2.1", "--site", site, fails=True
    )
    (tmp_path / "0.2.1").rename(site / "0.2.1")
    assert "would lose" in command("publish", site / "0.2.1", "--site", site, fails=True)


def test_the_workflow_may_lose_only_experimental_wheels(published, tmp_path, command):
    options = ("--site", published("0.1.0", **FULL), "--allow-experimental-loss")
    make_release(tmp_path / "a", "0.2.0", **FULL | {"wheels": LINUX + WINDOWS})
    make_release(tmp_path / "b", "0.2.0", **FULL | {"wheels": LINUX + ROCM})
    command("publish", tmp_path / "a", *options, fails=True)
    command("publish", tmp_path / "b", *options)
