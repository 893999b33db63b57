"""The real library takes thousands of seeded calls as each GPU."""

import itertools
import random
import re
from functools import cache

import pytest

from flash_attn_dist.settings import DISABLE_PREFIX
from tests.stand_in import workspace
from tests.stand_in.builds import SLIM_FLAGS
from tests.stand_in.calls import AUTO, ELEMENTS, HOPPER, PORTABLE_99K, STREAM, make_call
from tests.stand_in.cubins import kernels_by_target, kernels_for
from tests.stand_in.gpus import GPUS
from tests.stand_in.harness import INVALID, NOT_BUILT, OK, UNSUPPORTED

pytestmark = pytest.mark.slow

HEADS = [(4, 4), (28, 4)]
RESERVED_SHARED_BYTES = 1024  # from sm_90 on, cuobjdump counts what the driver keeps for a block


@cache
def seeded_calls():
    return [make_call(seed) for seed in range(6000)]


def as_any_gpu(full, gpu):
    """Plans depend on the table of kernels alone, so sm_90's cubins can stand for this GPU's."""
    return full.run(gpu, seeded_calls(), any_cubin=True)


def needs_hopper(call):
    return call["family"] == HOPPER or call["element"] == ELEMENTS["e4m3"]


def suits_masked_kernels(call):
    """Whether Hopper's are sure to serve it. Under a bias they may leave a few queries."""
    size = max(call["head_dim"], call["value_dim"])
    is_mask = (
        call["masks.bias.element"] == ELEMENTS["bool"] and not call["masks.blocks.by_query.data"]
    )
    biased = call["masks.bias.data"] and not is_mask
    if call.wide or call["leftpad_k"] or call["alibi_slopes"] or call["scale"] <= 0:
        return False
    if (call["page_table"] and call["k_rows"] % 8) or (biased and call["q_rows"] < 64):
        return False
    has_keys = not biased or call["masks.bias.key_stride"]
    return has_keys and size <= (128 if biased or call["dropout"] or call["softcap"] else 256)


def only_portable_serves(call):
    if call["indices.data"] or call["dqv.data"]:  # Hopper's kernels take only some of these
        return True
    large = max(call["head_dim"], call["value_dim"]) > 128
    alibi_or_dropout = call["alibi_slopes"] or call["dropout"]
    not_with_those = large or call["softcap"] or call["element"] == ELEMENTS["e4m3"]
    plain = call["scale"] > 0 and not (alibi_or_dropout or call["softcap"])
    if call.masked:
        return call["fp8_cache"] or not suits_masked_kernels(call)
    if call.wide:
        return not plain
    if call["fp8_cache"]:
        return bool(call["scale"] <= 0 or alibi_or_dropout)
    return bool(call["scale"] <= 0 or (alibi_or_dropout and not_with_those))


def is_servable(call, gpu):
    if needs_hopper(call) and gpu.sm != 90:
        return False
    on_hopper = call["family"] in (AUTO, HOPPER) and not only_portable_serves(call)
    return on_hopper or call["element"] != ELEMENTS["e4m3"]


def check_plan(outcome, gpu):
    call = outcome.call
    assert outcome.status == outcome.plan_status, outcome.message
    assert (outcome.status == OK) == is_servable(call, gpu), outcome.message
    if outcome.status != OK:
        wrong_gpu = call["family"] == HOPPER and gpu.sm != 90
        status, cause = (INVALID, "hopper") if wrong_gpu else (UNSUPPORTED, "e4m3")
        assert outcome.status == status and cause in outcome.message and not outcome.events
        return
    assert outcome.kernel in [launch.kernel for launch in outcome.launches]
    assert {event.stream for event in outcome.events} == {STREAM}
    assert list(workspace.faults(outcome)) == []
    if call["family"] == PORTABLE_99K:
        assert max(launch.shared_bytes for launch in outcome.launches) <= 99 * 1024
    if gpu.sm == 90 and call["family"] == AUTO and not only_portable_serves(call):
        assert outcome.family == "hopper" or re.search("decode|short|_d32_", outcome.kernel)
    for launch in outcome.launches:
        if "hopper" in launch.kernel and "transpose" not in launch.kernel:
            assert launch.blocks <= max(gpu.multiprocessors - call["sm_margin"], 1)


def check_resources(launch, resources, gpu):
    assert launch.symbol in resources, f"this GPU has no cubin of {launch.kernel}"
    used = resources[launch.symbol]
    assert -(-launch.threads // 32) * 32 * (-(-used.registers // 8) * 8) <= 65536
    static = used.static_shared_bytes - (RESERVED_SHARED_BYTES if gpu.sm >= 90 else 0)
    assert launch.shared_bytes + max(static, 0) <= gpu.shared_kib * 1024
    assert not launch.pdl or gpu.sm >= 90


def check_against_full(outcome, planned, built):
    """A flag refuses only the calls whose kernels it removed, and changes no other."""
    if {launch.kernel for launch in planned.launches} <= built:
        assert outcome == planned
    else:
        assert (outcome.plan_status, outcome.status, outcome.events) == (NOT_BUILT, NOT_BUILT, [])
        named = outcome.message.partition("made with ")[2].split(" and ")
        assert set(named) <= {DISABLE_PREFIX + flag for flag in SLIM_FLAGS}


@pytest.mark.parametrize("name", [name for name in GPUS if name != "T4"])  # see test_turing.py
def test_every_plan_fits_and_only_a_missing_kernel_refuses_a_call(full, slim, name):
    gpu, built = GPUS[name], set(slim.names.values())
    resources = kernels_for(slim.library, gpu.sm)
    outcomes = slim.run(gpu, seeded_calls())
    for planned, outcome in zip(as_any_gpu(full, gpu), outcomes, strict=True):
        try:
            check_plan(planned, gpu)
            check_against_full(outcome, planned, built)
            for launch in outcome.launches:
                check_resources(launch, resources, gpu)
        except AssertionError as error:
            raise AssertionError(f"{planned.call.name}: see python -m tests.stand_in -h") from error
    assert any(outcome.status == OK and outcome.call["softcap"] for outcome in outcomes)


def test_every_kernel_is_reached_and_fits_an_h100(full):
    """Rare kernels take further calls, which must pass the same checks."""
    gpu, unreached = GPUS["H100"], set(full.names)
    resources = kernels_for(full.library, gpu.sm)
    for other in ("T4", "A100", "RTX4090"):
        unreached -= {k.symbol for o in as_any_gpu(full, GPUS[other]) for k in o.launches}
    further = (list(map(make_call, range(n, n + 2000))) for n in range(6000, 30000, 2000))
    for calls in itertools.chain([seeded_calls()], further):
        for outcome in full.run(gpu, calls):
            if unreached & {launch.symbol for launch in outcome.launches}:
                check_plan(outcome, gpu)
            for launch in outcome.launches:
                check_resources(launch, resources, gpu)
                unreached.discard(launch.symbol)
        if not unreached:
            break
    assert sorted(map(full.names.get, unreached)) == []


def test_an_invariant_call_has_one_plan_in_any_batch(full):
    """The kernel and its tile depend on the heads and the features alone."""
    fixed = ("family", "element", "heads", "kv_heads", "head_dim", "value_dim", "softcap", "scale")
    plans, rng = {}, random.Random(0)
    calls = [make_call(seed, heads=rng.choice(HEADS)) for seed in range(5000)]
    calls = [c for c in calls if c.direction == "forward" and not c.masked]
    calls = [c for c in calls if not (c["dropout"] or c["alibi_slopes"])]
    for call in calls:
        call.fields["invariant"] = 1
    for outcome in full.run(GPUS["H100"], calls):
        if outcome.status == OK:
            (main,) = (k.parameters[0] for k in outcome.launches if k.kernel == outcome.kernel)
            assert not main["partials.splits"]
            plan = outcome.kernel, main.get("fold.heads"), main["schedule.tile.value"]
            call = outcome.call
            features = (*(call[name] for name in fixed), call["fp8_cache"], call.wide)
            features += (
                call["indices.block_queries"],
                call["indices.block_keys"],
                bool(call["qv.data"]),
            )
            assert plans.setdefault(features, plan) == plan
    assert len(plans) < len(calls) / 2


def test_the_table_lists_what_the_cubins_hold(full, slim):
    for harness in (full, slim):
        by_target = kernels_by_target(harness.library)
        assert set().union(*by_target.values()) == set(harness.names)
        assert len(set(harness.names.values())) == len(harness.names)
