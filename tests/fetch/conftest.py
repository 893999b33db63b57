import os

import pytest

from flash_attn_dist.fetch import download
from flash_attn_dist.fetch.fetcher import fetch_library
from flash_attn_dist.machine import Driver, Gpu
from flash_attn_dist.settings import Settings
from tests.fetch import servers
from tests.fetch.releases import write_release


@pytest.fixture(autouse=True)
def plain_network(monkeypatch):
    """No proxy or CA of the machine's, and no waiting between retries."""
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE", "_CERT_FILE", "_CERT_DIR", "PIP_CERT")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(
        download, "PATIENCE", download.Patience(pauses=(0, 0, 0, 0), longest_pause=0)
    )


@pytest.fixture
def wheel(tmp_path):
    return write_release(tmp_path / "release")


@pytest.fixture
def host(wheel):
    with servers.running(servers.Host, folder=wheel.parent) as server:
        yield server


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def cached(cache):
    """The names of the files in the cache, locks aside."""
    return lambda: sorted(file.name for file in cache.rglob("[!.]*") if file.is_file())


@pytest.fixture
def settings(cache):
    def make(address, **more):
        ours = {"FLASH_ATTN_WHEEL_URL": str(address), "FLASH_ATTN_CACHE_DIR": str(cache)}
        return Settings(ours | more)

    return make


@pytest.fixture
def fetch(settings):
    """Fetches for an H100, and returns the bytes of the library."""

    def run(address, **more):
        fetched = fetch_library([Gpu("H100", 90)], Driver((12, 8)), settings(address, **more))
        return fetched.library.read_bytes()

    return run
