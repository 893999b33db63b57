"""How the library treats the caller's context, a driver that cannot serve it, and bad calls."""

import ctypes.util
import itertools
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.stand_in.calls import AUTO, ELEMENTS, make_call
from tests.stand_in.gpus import GPUS
from tests.stand_in.harness import INVALID, NO_CODE, OK
from tests.stand_in.script import call_line

pytestmark = pytest.mark.slow

H100 = GPUS["H100"]


def plain_call(direction="forward", **changes):
    """One that the slim build serves on every GPU. A change is named as in flash_attn.h."""
    wanted = {"family": AUTO, "element": ELEMENTS["bf16"], "head_dim": 128, "value_dim": 128}
    absent = ("softcap", "dropout", "alibi_slopes", "page_table", "batch_index", "cu_seqlens_k")
    absent += ("masks.bias.data", "masks.blocks.by_query.data", "indices.data", "fp8_cache")
    for call in map(make_call, itertools.count()):
        is_plain = call["scale"] > 0 and not any(call[name] for name in absent) and not call.append
        if call.direction == direction and is_plain and all(call[k] == wanted[k] for k in wanted):
            return replace(call, fields=call.fields | changes)
    raise AssertionError


@pytest.mark.parametrize(
    ("current", "used", "retained"),
    [
        ([], "primary1", True),
        (["own1"], "own1", False),  # a green context, say
        (["own0"], "primary1", True),
        (["own1", "own0"], "primary1", True),
    ],
)
def test_a_call_runs_in_the_current_context_if_it_can_and_leaves_it_current(
    slim, current, used, retained
):
    on_second = {"attention.device": 1}
    calls = [plain_call("forward", **on_second), plain_call("backward", **on_second)]
    script = [*(f"push_own_context {name[-1]}" for name in current), *calls, "log_contexts"]
    output = slim.programs.run(slim.library, slim.lines(H100, script))
    outcomes = slim.parse(calls, output)
    assert [outcome.status for outcome in outcomes] == [OK, OK]
    assert {launch.context for outcome in outcomes for launch in outcome.launches} == {used}
    assert output[-1].split() == ["contexts", *current]
    assert [line for line in output if line.startswith("retain")] == ["retain primary1"] * retained


def test_the_default_scale_is_the_usual_one(slim):
    for outcome in slim.run(
        H100, [plain_call(way, **{"attention.scale": -1e300}) for way in ("forward", "backward")]
    ):
        [main] = (k.parameters[0] for k in outcome.launches if k.kernel == outcome.kernel)
        assert main["pass.scale"] == pytest.approx(128**-0.5)


def test_each_device_gets_its_own_shared_memory_limit(slim):
    calls = [plain_call(**{"attention.device": device}) for device in (0, 1, 0, 2)]
    assert [outcome.status for outcome in slim.run(H100, calls)] == [OK, OK, OK, INVALID]


def test_a_gpu_without_code_is_refused_and_the_context_restored(full):
    script = [plain_call(), "log_contexts"]
    output = full.programs.run(full.library, full.lines(replace(GPUS["A100"], sm=70), script))
    [outcome] = full.parse(script, output)
    assert outcome.status == NO_CODE and "no code for this GPU" in outcome.message
    assert output[-1] == "contexts"


def test_a_later_gpu_runs_the_ptx(slim):
    [outcome] = slim.run(replace(GPUS["RTX5090"], sm=130), [plain_call()])
    assert (outcome.status, outcome.family) == (OK, "portable")


def test_a_driver_of_an_earlier_cuda_is_refused(slim):
    [outcome] = slim.run(replace(H100, driver_version=12080), [plain_call()])
    assert outcome.status == NO_CODE and "the driver runs only CUDA 12" in outcome.message


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="a driver is installed")
def test_without_a_driver_the_library_loads_and_says_so(slim):
    tokens = call_line(plain_call(), slim.layouts).split()[2:]
    words = [4096 + int(token[1:]) if token[0] == "@" else int(token) for token in tokens]
    script = (
        f"import ctypes as c; library = c.CDLL({str(slim.library)!r});"
        f"print(library.fa_forward((c.c_uint64 * {len(words)})(*{words}), None, c.c_int64(0)));"
        "library.fa_last_error.restype = c.c_char_p; print(library.fa_last_error().decode())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == f"{NO_CODE}\nthe NVIDIA driver is not installed\n"


BROKEN_RULES = [
    ("forward", {"attention.abi_version": 0}, "fa_forward_defaults"),
    ("backward", {"attention.abi_version": 0}, "fa_backward_defaults"),
    ("forward", {"attention.abi_version": 3}, "compile the program"),
    ("forward", {"attention.family": 99}, "family"),
    ("forward", {"attention.element": 99}, "element"),
    ("forward", {"attention.head_dim": 100}, "head sizes"),
    ("forward", {"attention.value_dim": 4096}, "head sizes"),
    ("forward", {"attention.batch": 0}, "batch"),
    ("forward", {"attention.k_rows": 2**30}, "lengths"),
    ("forward", {"attention.heads": 7, "attention.kv_heads": 2}, "multiple of kv_heads"),
    ("forward", {"attention.scale": float("nan")}, "scale"),
    ("forward", {"attention.dropout": 1.0}, "dropout"),
    ("forward", {"attention.dropout": 0.5}, "rng_state"),
    ("forward", {"attention.q.row_stride": 132}, "^q must"),
    ("forward", {"attention.out.data": 0}, "^out must"),
    ("forward", {"attention.batch": 9, "attention.k_batches": 8}, "a row for each sequence"),
    ("forward", {"splits": -1}, "splits"),
    ("forward", {"page_table": 4096}, "at least one column"),
    ("forward", {"page_table": 4096, "batch_index": 4096}, "exclude each other"),
    ("backward", {"attention.element": ELEMENTS["e4m3"]}, "FP8"),
    ("backward", {"attention.lse": 0}, "lse"),
    ("backward", {"dk.data": 4104}, "^dk must"),
]


def test_a_call_that_breaks_a_rule_is_told_which_and_launches_nothing(slim):
    calls = [plain_call(direction, **changes) for direction, changes, _ in BROKEN_RULES]
    for outcome, (_, changes, rule) in zip(slim.run(H100, calls), BROKEN_RULES, strict=True):
        assert (outcome.plan_status, outcome.status, outcome.events) == (INVALID, INVALID, []), (
            changes
        )
        assert re.search(rule, outcome.message), changes
