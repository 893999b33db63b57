import sys
from importlib import metadata

from flash_attn_dist.build import requirements
from flash_attn_dist.settings import Settings
from tests.build.toy import REPOSITORY


def test_missing_and_outdated_requirements_are_listed(tmp_path):
    listed = '["packaging>=1", "pytest", "setuptools>=9999", "no-such-project"]'
    (tmp_path / "pyproject.toml").write_text(f"[build-system]\nrequires = {listed}\n")
    assert requirements.missing_base(tmp_path) == ["setuptools>=9999", "no-such-project"]


def test_a_finder_that_ignores_the_name_as_pips_does(tmp_path, monkeypatch):
    (tmp_path / "PKG-INFO").write_text("Name: flash-attn\nVersion: 2.8.3\n")

    class Finder:
        def find_spec(self, *arguments):
            return None

        def find_distributions(self, context):
            return [metadata.PathDistribution(tmp_path)]

    monkeypatch.setattr(sys, "meta_path", [Finder(), *sys.meta_path])
    assert requirements.missing_base(REPOSITORY) == []
    assert (requirements.find_cutlass(Settings({})) / "cute/tensor.hpp").is_file()
