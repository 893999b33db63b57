"""Imports the modules of real clients, which scripts/test installs without their dependencies."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

CLIENTS = Path(os.environ.get("TEST_CLIENTS", Path(sys.prefix) / "clients"))


def needs(package):
    return pytest.mark.skipif(not (CLIENTS / package).is_dir(), reason=f"needs {package}")


def load(module, without=()):
    """The module, without the `__init__` of its packages, which would import the whole library.

    The modules in `without` are replaced by mocks while it is imported.
    """
    *packages, _ = module.split(".")
    for depth in range(1, len(packages) + 1):
        spec = importlib.machinery.ModuleSpec(".".join(packages[:depth]), None, is_package=True)
        spec.submodule_search_locations = [str(CLIENTS.joinpath(*packages[:depth]))]
        sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    with pytest.MonkeyPatch.context() as patch:
        for name in without:
            patch.setitem(sys.modules, name, MagicMock())
        return importlib.import_module(module)
