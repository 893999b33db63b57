import random
from pathlib import Path
from urllib.parse import quote

import pytest

from flash_attn_dist.errors import Problem
from flash_attn_dist.fetch.address import Url, parse_address


@pytest.mark.parametrize(
    "tail", ["", "/", "//", "/manifest.json", "/index.html", "/cu12", "/cu13/flash-attn/", "#files"]
)
def test_any_address_inside_a_release_means_the_release(tail):
    assert parse_address(f"HTTPS://host:8443/a@b/0.1.0{tail}") == Url("https://host:8443/a@b/0.1.0")


def test_folders(tmp_path):
    assert parse_address("~/release/manifest.json") == Path.home() / "release"
    assert parse_address((tmp_path / "a b").as_uri()) == tmp_path / "a b"
    (tmp_path / "cu12").mkdir()
    assert parse_address(str(tmp_path / "cu12")) == tmp_path
    (tmp_path / "cu12/manifest.json").touch()
    assert parse_address(str(tmp_path / "cu12")) == tmp_path / "cu12"


@pytest.mark.parametrize(
    "text",
    ["ftp://a:secret@host", "a:secret@host/x", "https://a:secret@", "https://a:secret@host:port/"],
)
def test_a_malformed_address_is_refused_without_repeating_it(text):
    with pytest.raises(Problem, match="cannot be used") as raised:
        parse_address(text)
    assert "secret" not in str(raised.value)


def test_any_password_is_separated_from_what_is_shown():
    rng = random.Random(0)
    for _ in range(300):
        password = "p" + "".join(rng.choices("ab12@/:#?&[]é ", k=rng.randint(0, 8)))
        for typed in (password, quote(password, safe="")):
            url = parse_address(f"https://alice:{typed}@host/release")
            assert (str(url), url.login) == ("https://host/release", ("alice", password))
            assert "alice" not in repr(url)
