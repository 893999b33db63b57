"""Searches for cliffs: times each of `draws.py`'s calls against the least that it could take.

That floor is the longer of two times: its products at the rate of a large matrix product, and its
bytes at the rate of a copy. Both rates, and the time of an empty launch, are measured first.
Below head size 64, the forward's exponentials count instead of its products.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

import flash_attn
from flash_attn.benchmark import timing
from flash_attn.benchmark.draws import Draw, draw
from flash_attn.benchmark.measure import noting_failure
from flash_attn.benchmark.results import FLOOR, OURS, Row
from flash_attn.benchmark.workloads import UNITS, usual_dtype
from flash_attn.selfcheck.definition import visible

CALLS, _TOY_CALLS = 400, 30
# An exponential takes as long as a score's two products over so many columns.
_SOFTMAX_WIDTH = 128


class Rates(NamedTuple):
    flop: float  # in a second
    bytes: float
    launch: float  # seconds


def measure_cliffs(device: torch.device, divisor: int) -> list[Row]:
    """The worst come first, after any that failed. `divisor` shrinks the inputs."""
    rates, rows = _rates(device, divisor), []
    for seed in range(CALLS if divisor == 1 else _TOY_CALLS):
        call = draw(seed) if divisor == 1 else draw(seed).shrunk(divisor)
        rows.append(measure_draw(f"{seed}: {call}", call, rates, device))
    return sorted(rows, key=lambda row: row.speedup() or 0)


def measure_draw(name: str, call: Draw, rates: Rates, device: torch.device) -> Row:
    row = Row("cliffs", name, UNITS["cliffs"], note=call.options())
    with noting_failure(row, OURS):
        function, arguments = prepare(call, device)
        job: timing.Job = partial(function, **arguments)
        if "training" in call:
            job = partial(_train, function, arguments)
        with flash_attn.record_kernels() as kernels:
            job()
        row.note += f"; by {' and '.join(kernel.name for kernel in kernels)}"
        seconds = timing.queued_seconds(job, device)
        floor = _floor(call, arguments.get("attn_bias"), rates)
        row.figures = {OURS: seconds * 1e6, FLOOR: floor * 1e6}
    return row


def _train(function: Callable[..., Tensor], arguments: dict[str, Any]) -> object:
    learnt = [x for x in arguments.values() if isinstance(x, Tensor) and x.requires_grad]
    out = function(**arguments)
    return torch.autograd.grad(out, learnt, out.detach())


def _rates(device: torch.device, divisor: int) -> Rates:
    side = 8192 // divisor
    a, b = torch.randn(2, side, side, dtype=usual_dtype(device), device=device)
    product, copy, launch = (
        timing.queued_seconds(job, device) for job in (lambda: a @ b, b.clone, a[0, :1].zero_)
    )
    return Rates(2 * side**3 / product, 2 * b.nbytes / copy, launch)


def _floor(call: Draw, bias: Tensor | None, rates: Rates) -> float:
    """What a mask hides in whole tiles is no work, and a random one hides none."""
    share, passes = 1.0, 2 if "training" in call else 1
    if bias is not None and ("padding mask" in call or "document mask" in call):
        window = -1 if call.window is None else call.window, -1
        band = visible(call.queries[0], bias.shape[-1], bias.device, "causal" in call, window)
        kept = bias.sum((0, 1), dtype=torch.int32)
        share = float((kept * band).sum() / band.sum()) / len(bias)
    moved = call.bytes() + (0 if bias is None else bias.nbytes * (passes + bias.requires_grad))
    forward = replace(call, features=tuple(set(call.features) - {"training"})).flop()
    softmax = forward * max(_SOFTMAX_WIDTH / (call.dim + call.value_dim) - 1, 0)
    flop = (call.flop() + softmax) * share
    return max(flop / rates.flop, moved / rates.bytes) + passes * rates.launch


def prepare(call: Draw, device: torch.device) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function, and its arguments."""
    dtype = torch.float16 if "fp16" in call else usual_dtype(device)
    randn = partial(_randn, call, dtype, device)
    batch, cached = len(call.keys), call.form in ("cache", "mixed")
    queries = (batch, call.queries[0]) if call.form in ("dense", "cache") else (sum(call.queries),)
    keys: tuple[int, ...] = (sum(call.keys),) if call.form == "packed" else (batch, max(call.keys))
    given: dict[str, Any] = {"q": randn(*queries, call.heads, call.dim), **_options(call, device)}
    if "latent" in call:
        given["qv"] = randn(*queries, call.heads, call.value_dim)
    columns = max(call.keys)
    if call.page:
        given["block_table"], pages = _page_table(call.keys, call.page, device)
        keys, columns = (pages, call.page), given["block_table"].shape[1] * call.page
    k, v = (randn(*keys, call.kv_heads, dim) for dim in (call.dim, call.value_dim))
    if "fp8" in call:
        k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
        given["k_descale"] = given["v_descale"] = torch.ones(call.kv_heads, device=device)
    if not cached:
        given["dropout_p"] = 0.1 * ("dropout" in call)
    if call.form in ("dense", "cache"):
        given["attn_bias"] = _bias(call, columns, dtype, device)
    if call.form != "cache":
        given |= {"k": k, "v": v, "deterministic": "deterministic" in call}
        if call.form == "dense":
            return flash_attn.flash_attn_func, given
        return flash_attn.flash_attn_varlen_func, given | _sequences(call, device)

    lengths = torch.tensor(call.keys, dtype=torch.int32, device=device)
    given |= {"k_cache": k, "v_cache": v, "num_splits": int("deterministic" in call)}
    if "left pad" in call:
        given["cache_leftpad"] = lengths // 50
    if "append" in call:
        given["k"], given["v"] = (randn(*queries, *cache.shape[2:]) for cache in (k, v))
        lengths = lengths - call.queries[0]
    return flash_attn.flash_attn_with_kvcache, given | {"cache_seqlens": lengths}


def _randn(call: Draw, dtype: torch.dtype, device: torch.device, *shape: int) -> Tensor:
    values = torch.randn(shape, dtype=dtype, device=device)
    if "heads first" in call:
        values = values.transpose(1, 2).contiguous().transpose(1, 2)
    return values.requires_grad_("training" in call)


def _options(call: Draw, device: torch.device) -> dict[str, Any]:
    by_head = torch.linspace(0.001, 0.1, call.heads, device=device)
    return {
        "causal": "causal" in call,
        "window_size": (-1 if call.window is None else call.window, -1),
        "softcap": 30.0 * ("softcap" in call),
        "alibi_slopes": by_head if "alibi" in call else None,
        "s_aux": by_head if "sinks" in call else None,
    }


def _sequences(call: Draw, device: torch.device) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for axis, lengths in (("q", call.queries), ("k", call.keys)):
        offsets = [0, *accumulate(lengths), *[0] * (4 * len(lengths) * ("zero tail" in call))]
        given[f"cu_seqlens_{axis}"] = torch.tensor(offsets, dtype=torch.int32, device=device)
        given[f"max_seqlen_{axis}"] = 131072 if "loose max_seqlen" in call else max(lengths)
    return given


def _page_table(lengths: tuple[int, ...], page: int, device: torch.device) -> tuple[Tensor, int]:
    """Pages in a random order, and how many there are."""
    counts = [-(-length // page) for length in lengths]
    in_use = torch.arange(max(counts), device=device) < torch.tensor(counts, device=device)[:, None]
    order = torch.randperm(sum(counts), dtype=torch.int32, device=device)
    return order.new_full(in_use.shape, -1).masked_scatter_(in_use, order), len(order)


def _bias(call: Draw, keys: int, dtype: torch.dtype, device: torch.device) -> Tensor | None:
    batch, queries, key = len(call.keys), call.queries[0], torch.arange(keys, device=device)
    # What these two masks hide sets the call's time, so it is the same in every run.
    shares = torch.rand(batch, 1, 1, 1, generator=torch.Generator().manual_seed(keys)).to(device)
    if "padding mask" in call:
        return key < keys * (1 - shares / 2)
    if "document mask" in call:
        sizes = (keys * (1 + 7 * shares) / 16).long() + 1
        return (
            key // sizes == torch.arange(queries, device=device)[:, None] * keys // queries // sizes
        )
    if "random mask" in call:
        return torch.empty(batch, 1, queries, keys, dtype=torch.bool, device=device).bernoulli_(0.8)
    if "key bias" in call:
        return torch.randn(batch, 1, 1, keys, dtype=dtype, device=device)
    if "shared bias" in call or "learnt bias" in call:
        bias = torch.randn(1, call.heads, queries, keys, dtype=dtype, device=device)
        return bias.requires_grad_("learnt bias" in call and "training" in call)
    return None
