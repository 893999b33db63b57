"""Names, order and defaults are the compatibility contract; `signatures.txt` holds it."""

import importlib
import inspect
import operator
import os
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import flash_attn

HERE = Path(__file__).parent


def contract():
    for line in (HERE / "data/signatures.txt").read_text().splitlines():
        if line.startswith("["):
            module = line.strip("[]")
        elif line:
            yield pytest.param(module, line, id=f"{module}.{line.partition('(')[0]}")


@pytest.mark.parametrize(("module", "signature"), list(contract()))
def test_signature(cute, module, signature):
    name = signature.partition("(")[0]
    function = operator.attrgetter(name)(importlib.import_module(module))
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind is not parameter.KEYWORD_ONLY  # our additions
    ]
    assert inspect.isfunction(function)
    assert f"{name}{inspect.Signature(parameters)}" == signature


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs typing.get_overloads")
@pytest.mark.parametrize("name", [name for name in flash_attn.__all__ if "flash_attn_" in name])
def test_overloads_have_every_parameter(name):
    def outline(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default is p.empty) for p in parameters]

    function = getattr(flash_attn, name)
    assert list(map(outline, typing.get_overloads(function))) == [outline(function)] * 3


def test_what_libraries_detect():
    interface = flash_attn.flash_attn_interface
    assert [int(field) for field in flash_attn.__version__.split(".")] == [2, 8, 3]
    assert importlib.import_module("flash_attn_2_cuda") is interface.flash_attn_gpu
    assert isinstance(interface.USE_TRITON_ROCM, bool)
    assert "s_aux" in inspect.signature(flash_attn.flash_attn_varlen_func).parameters
    public = [name for name in flash_attn.__all__ if name.startswith("flash_attn_")]
    assert len(public) == 7
    assert all(getattr(flash_attn, name) is getattr(interface, name) for name in public)


def test_import_is_light_and_brings_no_flash_attention_3():
    program = """
import sys, flash_attn_2_cuda, flash_attn, torch
assert not torch.cuda.is_initialized()
assert not {"requests", "flash_attn.backends.triton", "flash_attn_3"} & set(sys.modules)
"""
    environment = os.environ | {"PYTHONPATH": str(HERE.parents[1])}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
