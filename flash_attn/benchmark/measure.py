"""Times each contender on one workload."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from flash_attn.benchmark import timing
from flash_attn.benchmark.contenders import contenders, family_contenders, make_inputs
from flash_attn.benchmark.results import Row
from flash_attn.benchmark.workloads import UNITS, Workload


def _clock(work: Workload) -> Callable[[timing.Job, torch.device], float]:
    if work.group == "host":
        return partial(timing.wall_seconds, calls=200)
    return timing.graph_seconds if work.cached else timing.device_seconds


@contextmanager
def noting_failure(row: Row, name: str) -> Iterator[None]:
    """A contender that cannot run a case, or has no memory for it, must not end the run."""
    try:
        yield
    except (RuntimeError, ImportError, TypeError) as error:  # the last from an older torch
        row.errors[name] = str(error).strip().partition("\n")[0][:160]


def measure(work: Workload, device: torch.device, families: bool = False) -> Row:
    """Contenders run in one order and then in the other, so that none gains from a cooler chip."""
    row, qkv = Row(work.group, str(work), UNITS[work.group]), make_inputs(work, device)
    clock = _clock(work)
    field = list((family_contenders if families else contenders)(work, qkv))
    fastest: dict[str, float] = {}
    for name, call, context in (*field, *reversed(field)):
        with noting_failure(row, name), context():
            job: timing.Job = call
            if work.backward:
                out = call()
                job = partial(torch.autograd.grad, out, qkv, torch.randn_like(out), True)
            seconds = clock(job, device)
            fastest[name] = min(seconds, fastest.get(name, seconds))
    row.figures = {name: work.figure(seconds) for name, seconds in fastest.items()}
    return row
