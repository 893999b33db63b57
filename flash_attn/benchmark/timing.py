"""The clocks. Each returns the median seconds of one call."""

import math
import statistics
import time
import timeit
from collections.abc import Callable

import torch

Job = Callable[[], object]
_BUDGET_SECONDS = 0.05
_FLUSH_BYTES = 256 * 2**20  # more than any GPU's L2 cache
_SHORTEST_FLUSH_SECONDS = 30e-6


def wall_seconds(job: Job, device: torch.device, calls: int = 1, repeat: int = 5) -> float:
    """The time that the host spends in a call. It waits for the device only between batches."""
    module = torch.get_device_module(device)
    job()
    batches = timeit.repeat(job, module.synchronize, time.perf_counter, repeat, calls)
    return statistics.median(batches) / calls


def device_seconds(job: Job, device: torch.device) -> float:
    """The time that the device spends on a call, starting with a cold L2 cache."""
    if device.type != "cuda":
        return wall_seconds(job, device)
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    job()
    estimate = _between_events(job, flush, 2)
    return _between_events(job, flush, min(max(int(_BUDGET_SECONDS / estimate), 5), 200))


def graph_seconds(job: Job, device: torch.device) -> float:
    """`device_seconds` of a replayed CUDA graph, as servers run calls shorter than their launch."""
    if device.type != "cuda":
        return wall_seconds(job, device)
    job()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        job()
    return device_seconds(graph.replay, device)


def queued_seconds(job: Job, device: torch.device) -> float:
    """`device_seconds` of a few calls, each behind so much work that the host's time is hidden."""
    if device.type != "cuda":
        return wall_seconds(job, device, repeat=1)
    flushes = math.ceil(wall_seconds(job, device, repeat=1) / _SHORTEST_FLUSH_SECONDS)
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    return _between_events(job, flush, 5, max(flushes, 20))


def _between_events(job: Job, flush: torch.Tensor, calls: int, flushes: int = 1) -> float:
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
    for start, end in pairs:
        for _ in range(flushes):
            flush.zero_()
        start.record()
        job()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3
