import json
import random
from pathlib import Path

import pytest
from packaging.tags import Tag

from flash_attn_dist.fetch.choice import Build, Need, choose
from flash_attn_dist.formats.manifest import Manifest

# As release 0.1.0 wrote it. Every later release must read it.
FORMAT_1 = Path(__file__).with_name("data").joinpath("manifest-1.json").read_bytes()


def test_format_1_is_read_whole():
    manifest = Manifest.from_json(FORMAT_1)
    old, new = json.loads(FORMAT_1), json.loads(manifest.to_json())
    for before, after in [*zip(old.pop("wheels"), new["wheels"], strict=True), (old, new)]:
        assert before.items() <= after.items()
    assert [wheel.min_driver for wheel in manifest.wheels] == [525, None]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"format": 1', '"format": 2', "has format 2"),
        ('"sources"', '"source"', "lacks the key 'sources'"),
        ('"size": 9000000', '"size": 9000000000', "outside the limit"),
        ('"flash_attn-2.8.3+0.1.0-12', '"C:flash_attn-2.8.3+0.1.0-12', "stays in its folder"),
        ("{", "[" * 100_000, "not JSON"),
    ],
    ids=range(5),
)
def test_refusals(old, new, reason):
    with pytest.raises(ValueError, match=reason):
        Manifest.from_json(FORMAT_1.replace(old.encode(), new.encode(), 1))


def test_any_damaged_value_is_refused_or_harmless():
    rng = random.Random(0)
    junk = [None, True, -1, 1.5, "", "x", "../x", [], [None], [[]], {}, {"a": 1}]
    tags = [Tag("py3", "none", "manylinux_2_28_x86_64")]
    need = Need("0123456789abcdef", build=Build("2.8.3+0.1.0", "x", (90,)), tags=tags)
    refused = 0
    for _ in range(1000):
        data = json.loads(FORMAT_1)
        part = rng.choice([data, data["wheels"][0], data["wheels"][0]["record"], data["others"][0]])
        part[rng.choice(list(part))] = rng.choice(junk)
        try:
            manifest = Manifest.from_json(json.dumps(data).encode())
        except ValueError:
            refused += 1
        else:
            assert choose(manifest, need).wheel is None
    assert refused > 500
