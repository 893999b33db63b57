"""A real build for sm_75 takes the seeded calls as a T4."""

from dataclasses import replace

import pytest

from tests.stand_in import workspace
from tests.stand_in.calls import AUTO, ELEMENTS, TURING
from tests.stand_in.cubins import cuobjdump, kernels_for
from tests.stand_in.gpus import GPUS
from tests.stand_in.harness import INVALID, OK, UNSUPPORTED
from tests.stand_in.test_launches import check_resources, seeded_calls

pytestmark = pytest.mark.slow

T4 = GPUS["T4"]


def test_every_launch_fits_64_kb_and_every_kernel_is_reached(turing):
    resources, reached = kernels_for(turing.library, T4.sm), set()
    for outcome in turing.run(T4, seeded_calls()):
        call = outcome.call
        narrow = max(call["head_dim"], call["value_dim"]) <= 128
        plain = not (call.masked or call.wide or call["fp8_cache"] or call["indices.data"])
        covered = call["element"] == ELEMENTS["fp16"] and narrow and plain
        status = INVALID if call["family"] != AUTO else OK if covered else UNSUPPORTED
        assert outcome.status == status, call.name
        if outcome.status == OK:
            assert outcome.family == "turing" and list(workspace.faults(outcome)) == []
        for launch in outcome.launches:
            check_resources(launch, resources, T4)
            reached.add(launch.kernel)
    assert {name for name in turing.names.values() if name.startswith("turing")} <= reached


def test_forcing_it_on_an_h100_gives_the_kernels_of_a_t4(turing):
    calls = [
        replace(c, fields=c.fields | {"attention.family": TURING}) for c in seeded_calls()[:500]
    ]
    t4, h100 = (turing.run(gpu, calls, any_cubin=True) for gpu in (T4, GPUS["H100"]))
    assert [(o.status, o.kernel) for o in h100] == [(o.status, o.kernel) for o in t4]
    assert any(outcome.status == OK for outcome in h100)


def test_its_products_use_the_tensor_cores(turing):
    ptx = cuobjdump("--dump-ptx", turing.library)
    assert "mma.sync.aligned.m16n8k8" in ptx and "m16n8k16" not in ptx and "cp.async" not in ptx
