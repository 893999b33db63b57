"""Lets real client libraries find this checkout as they would find an installed package."""

import sys

import pytest

DISTRIBUTIONS = {
    "flash_attn": ("2.8.3", "flash_attn"),
    "flash_attn_3": ("3.0.0", "flash_attn_interface"),
    "flash_attn_4": ("4.0.0", "flash_attn"),
}


@pytest.fixture(scope="package", autouse=True)
def installed(tmp_path_factory):
    """Clients read the metadata once, so tests import them only after this has run."""
    site = tmp_path_factory.mktemp("site")
    for name, (version, module) in DISTRIBUTIONS.items():
        folder = site / f"{name}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name.replace('_', '-')}\nVersion: {version}\n")
        (folder / "top_level.txt").write_text(module)
    sys.path.append(str(site))
    yield
    sys.path.remove(str(site))


@pytest.fixture
def transformers(monkeypatch, cute):
    """The library, without its rule that flash attention needs a GPU."""
    module = pytest.importorskip("transformers")
    checks = module.utils.import_utils
    monkeypatch.setattr(checks, "is_torch_cuda_available", lambda: True)
    for version in (2, 3, 4):
        getattr(checks, f"is_flash_attn_{version}_available").cache_clear()
    return module
