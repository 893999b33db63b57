"""Whatever is not the released wheel is refused, and nothing of it stays in the cache."""

import itertools
import json
from dataclasses import replace

import pytest

from flash_attn_dist.errors import Problem
from flash_attn_dist.fetch.address import parse_address
from flash_attn_dist.fetch.cache import cached_wheel
from flash_attn_dist.fetch.origin import Origin
from flash_attn_dist.formats import wheel as wheel_format
from flash_attn_dist.formats.manifest import read_manifest, sha256_of
from flash_attn_dist.formats.stamp import Stamp
from flash_attn_dist.record import library_name
from tests.fetch import servers
from tests.fetch.releases import RECORD, library, write_release


def changed(request):
    request.answer(200, request.content[:-1] + b"x")


@pytest.mark.parametrize("fault", [servers.page(), servers.page(False), changed, servers.endless])
def test_other_bytes_are_refused_by_their_hash(host, fetch, cached, fault):
    host.faults[".whl"] = itertools.repeat(fault)
    with pytest.raises(Problem, match="wrong SHA-256"):
        fetch(host.url)
    assert cached() == []


@pytest.mark.parametrize(
    ("fault", "reason"), [(servers.page(), "not JSON"), (servers.endless, "larger than the limit")]
)
def test_something_else_in_place_of_the_manifest(host, fetch, fault, reason):
    host.faults[".json"] = itertools.repeat(fault)
    with pytest.raises(Problem, match=reason):
        fetch(host.url)


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/etc/x", "..\\x", "C:x", "\\\\host\\share"])
def test_a_member_that_leaves_its_folder(tmp_path, fetch, cached, name):
    wheel = write_release(tmp_path / "release", {name: b""})
    with pytest.raises(Problem, match="leaves its folder"):
        fetch(wheel.parent)
    assert cached() == []


def test_a_wheel_that_unpacks_past_the_limit(tmp_path, fetch, cached, monkeypatch):
    monkeypatch.setattr(wheel_format, "MAX_FILE_BYTES", 1_000_000)
    wheel = write_release(tmp_path / "release", {"zeros": bytes(1_000_000)})
    with pytest.raises(Problem, match="unpacks to more than the limit"):
        fetch(wheel.parent)
    assert cached() == []


def test_a_library_that_is_not_the_manifests(tmp_path, fetch, cached):
    other = library(replace(RECORD, cubins=("80",)))
    wheel = write_release(tmp_path / "release", {"flash_attn_dist/libflash_attn.so": other})
    with pytest.raises(Problem, match="not the one that the manifest describes"):
        fetch(wheel.parent)
    assert cached() == []


def test_an_sdist_notices_a_mirror_that_changes_wheel_and_manifest(wheel, cache):
    origin = Origin(parse_address(str(wheel.parent)), Stamp(sha256={wheel.name: sha256_of(wheel)}))
    assert cached_wheel(origin, read_manifest(wheel.parent).wheels[0], cache).name == wheel.name
    write_release(wheel.parent, {"flash_attn/extra.py": b""})
    with pytest.raises(Problem, match="not the one that this sdist was released with"):
        cached_wheel(origin, read_manifest(wheel.parent).wheels[0], cache)


def test_a_manifest_that_points_outside_the_release(wheel, host, fetch):
    path = wheel.with_name("manifest.json")
    manifest = json.loads(path.read_text())
    manifest["wheels"][0]["file"] = f"../{wheel.name}"
    path.write_text(json.dumps(manifest))
    with pytest.raises(Problem, match="not a file name that stays in its folder"):
        fetch(host.url)
    assert host.requests == [(".json", 0)]


def test_damage_in_the_cache_is_mended(wheel, fetch, cache):
    fetch(wheel.parent)
    (kept,), (unpacked,) = cache.rglob("*.whl"), cache.rglob(library_name())
    for file in (kept, kept.with_name(f"{kept.name}.part"), unpacked):
        file.write_bytes(b"damaged")
    assert fetch(wheel.parent) == library()
    assert kept.read_bytes() == wheel.read_bytes()
