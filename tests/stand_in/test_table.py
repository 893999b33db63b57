"""The table of kernels: what the docs say of it, and the words of its refusals."""

import ctypes
import re

import pytest

from flash_attn_dist.doctor.child import HEADS, ROWS
from tests.stand_in.calls import ELEMENTS, PORTABLE, TURING
from tests.stand_in.gpus import GPUS
from tests.stand_in.harness import CSRC, UNSUPPORTED
from tests.stand_in.test_cache_plans import Described
from tests.stand_in.test_driver_use import plain_call

pytestmark = pytest.mark.slow


def rows_of(harness):
    library = ctypes.CDLL(str(harness.library.absolute()))
    library.fa_kernel_table.restype = ctypes.c_char_p
    return [line.split("\t") for line in library.fa_kernel_table().decode().splitlines()]


def test_the_docs_hold_the_table(full):
    table = "".join(f"| `{name}` | {' | '.join(cells)} |\n" for name, *cells in rows_of(full))
    assert f"|---|\n{table}\n" in (CSRC.parent / "docs/kernels.md").read_text(), table


def test_the_build_has_each_rows_largest_kernel(full):
    for name, elements, size, *_ in rows_of(full):
        for element in elements.split(", "):
            assert any(re.match(f"{name}_{element}_d{size}_", own) for own in full.names.values())


@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256])
@pytest.mark.parametrize(("gpu", "family"), [("H100", "hopper"), ("A100", "portable")])
def test_the_doctors_call_tries_the_main_kernel_of_the_gpus_own_family(full, gpu, family, dim):
    made = Described(
        "forward", 1, (HEADS, HEADS), (dim, dim), q_rows=ROWS, k_rows=ROWS, k_batches=1
    )
    made.set(window_right=-1)
    for name in ("q", "k", "v", "out"):
        made.tensor(f"attention.{name}", ROWS, HEADS, dim)
    [outcome] = full.run(GPUS[gpu], [made.call])
    assert outcome.kernel.startswith(f"{family}_forward_bf16_d{dim}_")


FP16, E4M3 = ({"element": ELEMENTS[name]} for name in ("fp16", "e4m3"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"family": TURING}, "turing family has no kernels for bf16"),
        (
            {"family": TURING, "head_dim": 136, **FP16},
            "turing family has no kernels for head size 136",
        ),
        ({"family": PORTABLE, **E4M3}, "portable family has no kernels for e4m3"),
        ({"alibi_slopes": 4096, **E4M3}, "hopper family has no kernels for e4m3 with alibi"),
    ],
)
def test_a_refusal_names_what_is_lacking(full, changes, message):
    call = plain_call(**{f"attention.{name}": value for name, value in changes.items()})
    [outcome] = full.run(GPUS["H100"], [call])
    assert (outcome.status, outcome.message) == (UNSUPPORTED, f"the {message}")
