"""Attention written the plain way in float64, and comparisons with it."""

import math
from collections import defaultdict
from itertools import accumulate, pairwise

import torch

import flash_attn


def visible(queries, keys, device, causal=False, window_size=(-1, -1), attention_chunk=0):
    """(queries, keys): who sees whom."""
    left, right = (min(side, queries + keys) for side in window_size)
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device)
    if left >= 0:
        mask = mask.triu(keys - queries - left)
    if causal or right >= 0:
        mask = mask.tril(keys - queries + (0 if causal else right))
    if attention_chunk:
        own = torch.arange(keys - queries, keys, device=device) // attention_chunk
        mask &= own[:, None] == torch.arange(keys, device=device) // attention_chunk
    return mask


def scores_of(
    q, k, softmax_scale=None, softcap=0.0, alibi_slopes=None, attn_bias=None, keep=None, **mask
):
    """(..., heads, queries, keys) from (..., rows, heads, dim)."""
    (queries, heads, dim), keys = q.shape[-3:], k.shape[-3]
    k = k.double().repeat_interleave(heads // k.shape[-2], -2)
    scores = q.double().transpose(-3, -2) @ k.movedim(-3, -1)
    scores = scores * (1 / math.sqrt(dim) if softmax_scale is None else softmax_scale)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if alibi_slopes is not None:
        own = torch.arange(keys - queries, keys, device=q.device)
        distance = (own[:, None] - torch.arange(keys, device=q.device)).abs()
        scores = scores - alibi_slopes.double()[..., None, None] * distance
    if attn_bias is not None and attn_bias.dtype == torch.bool:
        scores = scores.where(attn_bias, -math.inf)
    elif attn_bias is not None:
        scores = scores + attn_bias.double()
    if keep is not None:
        scores = scores.where(keep, -math.inf)
    return scores.where(visible(queries, keys, q.device, **mask), -math.inf)


def attention(q, k, v, s_aux=None, reweigh=lambda weights: weights, blind=math.inf, **options):
    """(out, lse). `reweigh` changes the unnormalised weights, as dropout does."""
    scores = scores_of(q, k, **options)
    peak = torch.nn.functional.pad(scores.detach(), (0, 1), value=-math.inf).amax(-1, keepdim=True)
    peak = peak.nan_to_num(neginf=0.0)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    if s_aux is not None:
        total = total + (s_aux.double()[:, None, None] - peak).exp()
    sees = total > 0
    total = total.where(sees, 1)
    v = v.double().repeat_interleave(q.shape[-2] // v.shape[-2], -2).transpose(-3, -2)
    out = (reweigh(weights) @ v / total).transpose(-3, -2)
    return out, (peak + total.log()).where(sees, blind)[..., 0]


def offsets(lengths):
    return [0, *accumulate(lengths)]


def rows_of(lengths, used=None):
    """The slice of each packed sequence, or of its first `used` rows."""
    ends = pairwise(offsets(lengths))
    return [slice(a, a + n) for (a, _), n in zip(ends, used or lengths, strict=True)]


def packed_attention(q, k, v, q_rows, k_rows, blind=math.inf, **options):
    """`attention` of each pair of slices. Other rows see no key."""
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=torch.float64)
    lse = q.new_full((q.shape[1], len(q)), blind, dtype=torch.float64)
    alike = defaultdict(list)  # sequences of the same lengths are one batch
    for rows, keys in zip(q_rows, k_rows, strict=True):
        rows, keys = range(len(q))[rows], range(len(k))[keys]
        alike[len(rows), len(keys)].append((rows.start, keys.start))
    for lengths, starts in alike.items():
        pairs = zip(torch.tensor(starts).T, lengths, strict=True)
        rows, keys = ((start[:, None] + torch.arange(n)).to(q.device) for start, n in pairs)
        out[rows], part = attention(q[rows], k[keys], v[keys], blind=blind, **options)
        lse[:, rows] = part.transpose(0, 1)
    return out, lse


def apply_rope(x, cos, sin, positions, interleaved):
    """The rotary embedding of (..., rows, heads, dim), as a complex product."""
    size = 2 * cos.shape[-1]
    pairs = x[..., :size].double().unflatten(-1, (-1, 2) if interleaved else (2, -1))
    axis = -1 if interleaved else -2
    angles = torch.complex(cos.double(), sin.double())[positions].unsqueeze(-2)
    rotated = torch.complex(*pairs.unbind(axis)) * angles
    rotated = torch.stack((rotated.real, rotated.imag), axis).flatten(-2)
    return torch.cat((rotated, x[..., size:].double()), -1)


def assert_close(got, wanted, name="out", roundings=1):
    """The error is that of about so many roundings to got's dtype, both in norm and at its worst.

    One rounding leaves a relative error of 0.21 eps in norm. Kernels also round the weights, and
    their outputs have up to 0.28 eps. The bound is 0.5 eps, and a bfloat16 result that is 2% too
    large has 2.6 eps.
    """
    assert got.shape == wanted.shape, f"{name} is {tuple(got.shape)}, not {tuple(wanted.shape)}"
    if not got.numel():
        return
    unit = roundings * max(torch.finfo(got.dtype).eps, 1e-5)
    wanted = wanted.detach().double()
    error = got.detach().double() - wanted
    measures = [error.norm(), error.abs().max(), wanted.norm(), wanted.abs().max()]
    norm, worst, size, largest = torch.stack(measures).tolist()
    if largest < 1e-9:  # dq and dk of rows with one key, which cancel up to the order of two sums
        within(worst, 1e-3, f"{name}, which should be zero,")
        return
    within(worst / largest, unit, f"{name} at its worst")
    within(norm / size, unit * (0.5 + got.numel() ** -0.5), f"{name} in norm")


def within(error, bound, what):
    assert error <= bound, f"{what} is off by {error:.3g}; the bound is {bound:.3g}"


def assert_same_forward(got, wanted):
    """Compare two pairs (out, lse)."""
    assert got[0].is_contiguous() and got[1].dtype == torch.float32
    assert_close(got[0], wanted[0])
    finite = wanted[1].isfinite()
    assert got[1].shape == finite.shape
    assert torch.equal(got[1].double()[~finite], wanted[1][~finite]), "LSE of rows with no key"
    if finite.any():
        error = (got[1] - wanted[1]).abs() / (1 + wanted[1].abs() / 16)
        within(error[finite].max().item(), 2e-4, "the LSE")


def assert_same_training(inputs, call, define, through_lse=False):
    """Compare out, LSE and gradients of two functions of the named `inputs`."""
    inputs = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in inputs.items()}
    wanted = define(**exact)
    with flash_attn.record_kernels() as kernels:
        got = call(**inputs)[:2]
        assert_same_forward(got, wanted)
        seeds = [torch.randn_like(got[0])]
        if through_lse:
            seeds.append(torch.randn_like(got[1]) * got[1].isfinite())
        torch.autograd.backward(got[: len(seeds)], seeds)
    assert [kernel.direction for kernel in kernels] == ["forward", "backward"]
    torch.autograd.backward(wanted[: len(seeds)], [seed.double() for seed in seeds])
    for name, tensor in inputs.items():
        assert tensor.grad.dtype == tensor.dtype
        assert_gradient_close(tensor.grad.to(got[0].dtype), exact[name].grad, name)


def assert_gradient_close(got, wanted, name="q"):
    """A sink's gradient sums rounded outputs of every row, with much cancellation."""
    assert_close(got, wanted, f"d{name}", 4 if name == "s_aux" else 2)
