"""What the native backend hands to the library, seen by a C mock built on the real header."""

import ctypes
import math
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import flash_attn_interface as fa3
import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import flash_attn
from flash_attn.backends.native import Native, abi, loader
from flash_attn.core import torch_compat
from flash_attn.core.request import FIELDS, TENSOR_FIELDS, Backprop, Request
from flash_attn.dispatch import execute, repeats
from flash_attn_dist.machine import Gpu
from tests.attention.modes import deterministic_algorithms

HERE = Path(__file__).parent
HEADER = HERE.parents[1] / "csrc/include/flash_attn.h"
STREAM = 0x5EED


class Mock:
    def __init__(self, library):
        self.library = library

    def set(self, name, value, kind=ctypes.c_int):
        kind.in_dll(self.library, f"mock_{name}").value = value

    def saw(self, **expected):
        """Assert fields of the last call. A tensor stands for its address, or for an fa_tensor."""
        text = (ctypes.c_char * 8192).in_dll(self.library, "mock_report").value.decode()
        pairs = (line.replace("->", "_").split() for line in text.splitlines())
        report = {name.replace("[", "").replace("]", ""): float(value) for name, value in pairs}
        wanted = {}
        for name, value in expected.items():
            if f"{name}.data" in report:
                axes = ("batch", "row", "head") if value.dim() > 2 else ("batch", "head")
                strides = {2: value.stride(), 3: (0, *value.stride()), 4: value.stride()}
                pairs = zip(axes, strides[value.dim()], strict=False)
                wanted |= {f"{name}.{axis}_stride": stride for axis, stride in pairs}
                name += ".data"
            wanted[name] = value.data_ptr() if torch.is_tensor(value) else value
        assert {name: report[name] for name in wanted} == wanted


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("mock") / "mock.so"
    source = HERE / "mock_library.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-I", HEADER.parent, source, "-o", path], check=True)
    return loader.load(path)


@pytest.fixture
def mock(library, monkeypatch):
    monkeypatch.setattr(loader, "library_for", lambda device: library)
    monkeypatch.setattr(loader, "gpu_of", lambda device: Gpu("RTX 5090", 120))
    monkeypatch.setattr(torch_compat, "current_stream", lambda _: STREAM)
    monkeypatch.setattr(execute, "select", lambda device, dtype: Native(device, "portable-99k"))
    mock = Mock(library)
    mock.set("status", abi.OK)
    mock.set("workspace_bytes", 0, ctypes.c_int64)
    with flash_attn.use_backend("auto"):  # so that no call is remembered into or out of this test
        yield mock


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_dense_call(mock):
    q, k, v = randn(2, 6, 5, 32).transpose(1, 2), randn(2, 7, 3, 32), randn(2, 7, 2, 3, 16)[:, :, 1]
    slopes, sinks = torch.rand(2, 6), torch.rand(6)
    out, lse, _ = flash_attn.flash_attn_func(
        q, k, v, 0, 0.25, False, (3, 4), 9.0, slopes, return_attn_probs=True, s_aux=sinks
    )
    mock.saw(
        abi_version=abi.VERSION, stream=STREAM, family=3, element=1, batch=2, heads=6, kv_heads=3
    )
    mock.saw(head_dim=32, value_dim=16, q_rows=5, k_rows=7, k_batches=2, max_q=5, max_k=7)
    mock.saw(window_left=3, window_right=4, chunk=0, scale=0.25, softcap=9.0, blind_lse=math.inf)
    mock.saw(alibi_slopes=slopes, alibi_batch_stride=6, sinks=sinks, dropout=0, rng_state=0)
    mock.saw(q=q, k=k, v=v, out=out, lse=lse, cu_seqlens_q=0, page_table=0)


def test_structs_are_those_of_the_header(tmp_path):
    structs = {
        "fa_forward_call": abi.FORWARD_CALL,
        "fa_backward_call": abi.BACKWARD_CALL,
        "fa_append": abi.APPEND,
        "fa_descale": abi.DESCALE,
    }
    kind = "_Generic({}, int64_t: 'q', double: 'd', default: 'Q')"
    claims = []
    for struct, fields in structs.items():
        layout = abi.Layout(fields)
        claims.append(f"sizeof({struct}) == {len(layout.word) * abi.WORD_BYTES}")
        for name, word in layout.word.items():
            nested = struct.endswith("call") and name.partition(".")[0] in abi.ATTENTION
            path = f"attention.{name}" if nested else name
            claims.append(f"offsetof({struct}, {path}) == {word * abi.WORD_BYTES}")
            claims.append(f"{kind.format(f'(({struct}*)0)->{path}')} == '{layout.kinds[name]}'")
    source = "".join(f'_Static_assert({claim}, "");\n' for claim in claims)
    command = ["cc", "-fsyntax-only", "-include", "stddef.h", "-include", HEADER, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


@contextmanager
def only_remembered_calls():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execute, "check", None)
        yield


def test_repeated_call_follows_addresses_and_stream(mock, monkeypatch):
    call = partial(flash_attn.flash_attn_func, causal=True, return_attn_probs=True)
    call(*randn(3, 2, 5, 2, 16))
    monkeypatch.setattr(torch_compat, "current_stream", lambda _: 7)
    q, k, v = randn(3, 2, 5, 2, 16)
    with only_remembered_calls():
        out, lse, _ = call(q, k, v)
    mock.saw(stream=7, q=q, k=k, v=v, out=out, lse=lse, window_right=0, blind_lse=math.inf)
    shifted = randn(q.numel() + 1)[1:].view_as(q).copy_(q)
    assert torch.equal(call(shifted, k, v)[0], q)


def test_keys_that_grow_need_no_new_checks(mock):
    q = randn(2, 1, 4, 16)
    flash_attn.flash_attn_func(q, *randn(2, 2, 5, 2, 16))
    for length in (6, 300, 6, 1):
        k, v = randn(2, 2, length, 16).transpose(1, 2), randn(2, length, 2, 16)
        with only_remembered_calls():
            out = flash_attn.flash_attn_func(q, k, v)
        mock.saw(q=q, k=k, v=v, out=out, k_rows=length, max_k=length, q_rows=1)


def test_keys_that_grow_without_end_fill_no_memory(mock, monkeypatch):
    monkeypatch.setattr(repeats, "CAPACITY", 8)
    q = randn(2, 1, 4, 16)
    for length in range(1, 40):
        flash_attn.flash_attn_func(q, *randn(2, 2, length, 2, 16))
        mock.saw(k_rows=length)
    assert sum(map(len, repeats._repeats.values())) <= 8


@pytest.mark.parametrize(
    ("k", "v"),
    [
        ((2, 6, 2, 16), (2, 7, 2, 16)),
        ((3, 6, 2, 16), (3, 6, 2, 16)),
        ((2, 6, 3, 16), (2, 6, 3, 16)),
        ((2, 6, 2, 32), (2, 6, 2, 16)),
        ((6, 2, 16), (6, 2, 16)),
    ],
)
def test_keys_that_differ_in_more_than_length_are_checked(mock, k, v):
    q = randn(2, 1, 4, 16)
    flash_attn.flash_attn_func(q, *randn(2, 2, 5, 2, 16))
    with pytest.raises(RuntimeError, match="but q is"):
        flash_attn.flash_attn_func(q, randn(*k), randn(*v))


def test_longer_keys_that_kernels_cannot_address_are_copied(mock):
    q, k = randn(2, 1, 4, 16), randn(2, 6, 2, 17)[..., :16]
    flash_attn.flash_attn_func(q, *randn(2, 2, 5, 2, 16))
    flash_attn.flash_attn_func(q, k, k)
    mock.saw(**{"k.head_stride": 16}, k_rows=6)


@pytest.mark.parametrize("field", FIELDS)
def test_signature_overlooks_no_field(field):
    q, signatures = randn(2, 2, 2, 16), set()
    for value in (q, q[:, :1], q.transpose(0, 1), q.half()):
        request = Request(q, q, q)
        setattr(request, field, value if field in TENSOR_FIELDS else 2 + len(signatures))
        signatures.add(repeats.look_up(request, None)[0])
    assert len(signatures) == 4


def test_cache_call_is_remembered_with_all_its_tensors(mock):
    def tensors():
        q, k, v, *caches = randn(5, 2, 3, 2, 16)
        return q, *caches, k, v, *randn(2, 9, 8), ints(0, 0), None, ints(0, 1), ints(1, 0)[:, None]

    flash_attn.flash_attn_with_kvcache(*tensors())
    q, k_cache, _, k, v, cos, sin, used, _, pads, table = again = tensors()
    with only_remembered_calls():
        flash_attn.flash_attn_with_kvcache(*again)
    mock.saw(q=q, k=k_cache, append_k=k, append_v=v, append_rotary_cos=cos, append_rotary_sin=sin)
    mock.saw(seqused_k=used, leftpad_k=pads, page_table=table)


def test_packed_training_is_remembered(mock):
    def step():
        q, cu = randn(9, 2, 16).requires_grad_(), ints(0, 4, 9)
        out = flash_attn.flash_attn_varlen_func(q, q, q, cu, cu, 5, 5)
        dout = torch.ones_like(out)
        out.backward(dout)
        return {"q": q, "out": out, "dout": dout, "cu_seqlens_k": cu}

    mock.set("workspace_bytes", 1000, ctypes.c_int64)
    _first = step()
    with only_remembered_calls():
        mock.saw(**step())


@pytest.mark.parametrize("stacked", [False, True], ids=["separate", "qkvpacked"])
def test_repeated_backward_follows_strides_and_the_switch(mock, stacked):
    def step(relayout=lambda x: x, hook=lambda x: x, switch=False):
        qkv, dout = randn(2, 5, 3, 2, 16).requires_grad_(), relayout(randn(2, 5, 2, 16))
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, hook):
            out = (
                flash_attn.flash_attn_qkvpacked_func(qkv)
                if stacked
                else flash_attn.flash_attn_func(*qkv.unbind(2))
            )
        with deterministic_algorithms(switch):
            (dqkv,) = torch.autograd.grad(out, qkv, dout)
        mock.saw(dout=dout, deterministic=switch)
        assert torch.equal(dqkv, torch.cat((dout[:, :, None], qkv[:, :, 1:]), 2))

    def heads_first(x):
        return x.transpose(1, 2).contiguous().transpose(1, 2)

    for change in ({}, {"relayout": heads_first}, {"hook": heads_first}, {"switch": True}):
        for _ in range(3):
            step(**change)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execute, "run_backward", None)
        step()


@pytest.mark.parametrize("heads_first", [False, True])
def test_remembered_call_returns_a_contiguous_output(mock, heads_first):
    q = randn(1, 3, 3, 16).transpose(1, 2 if heads_first else 1)
    for _ in range(2):
        out = flash_attn.flash_attn_func(q, q, q)
        assert out.is_contiguous() and torch.equal(out, q)


def test_converted_tensors_are_converted_each_time(mock):
    cache, new = randn(2, 9, 2, 16), randn(2, 1, 2, 16)
    for place in (3, 5):
        used = torch.tensor([place, place])
        flash_attn.flash_attn_with_kvcache(new, cache, cache, new, new, cache_seqlens=used)
        assert torch.equal(cache[:, place], new[:, 0])


@pytest.mark.parametrize(
    "wrap", [torch.tensor, lambda x: torch.nn.Parameter(torch.tensor(x), False), np.array]
)
@pytest.mark.parametrize(("option", "field"), [("softmax_scale", "scale"), ("softcap", "softcap")])
def test_number_that_changes_in_place_is_read_each_time(mock, option, field, wrap):
    q, number = randn(1, 2, 2, 16), wrap(0.5)
    for expected in (1.0, 2.0):
        number *= 2
        flash_attn.flash_attn_func(q, q, q, **{option: number})
        mock.saw(**{field: expected})


def test_determinism_switch_reaches_a_remembered_call(mock):
    q = randn(1, 3, 2, 16).requires_grad_()
    for switch in (False, True, False):
        with deterministic_algorithms(switch):
            out = flash_attn.flash_attn_func(q, q, q)
            mock.saw(invariant=switch)
            out.sum().backward()
            mock.saw(deterministic=switch)


def test_masks_reach_both_passes(mock):
    q, bias = randn(2, 130, 2, 16).requires_grad_(), torch.randn(2, 1, 130).requires_grad_()
    mask = flash_attn.prepare_mask(torch.rand(2, 1, 130, 130) < 0.5)
    strides = {"batch_stride": 0, "head_stride": 130, "query_stride": 0, "key_stride": 1}
    fields = {f"bias.{name}": value for name, value in (strides | {"element": 3}).items()}
    fields |= {"bias.data": bias, "blocks.runs": mask.runs, "blocks.bitmaps": mask.bitmaps}
    fields |= {"blocks.run_count": len(mask.runs), "blocks.bitmap_count": len(mask.bitmaps)}
    fields |= {"blocks.by_query.batch_stride": 4, "blocks.by_query.head_stride": 0}
    fields |= {"blocks.by_query.data": mask.by_query, "blocks.by_query.block_stride": 2}
    out = flash_attn.flash_attn_func(q, q, q, attn_bias=bias, block_mask=mask)
    mock.saw(**fields)
    [dbias] = torch.autograd.grad(out, bias, out)
    mock.saw(**fields, **{"blocks.by_key.data": mask.by_key, "dbias.data": dbias})
    mock.saw(**{f"dbias.{name}": value for name, value in strides.items()})


def test_latent_attention_and_an_fp8_cache(mock):
    q, qv, k, v = (randn(2, 3, heads, dim) for heads in (2, 1) for dim in (64, 512))
    fa3.flash_attn_func(q, k, v, qv=qv)
    mock.saw(qv=qv, head_dim=64, value_dim=512, fp8_cache=0)
    k, v, descale = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn), torch.rand(2, 1)
    flash_attn.flash_attn_with_kvcache(q, k, v, v_descale=descale)
    mock.saw(element=1, fp8_cache=1, k=k, v=v, **{"descale2.data": descale, "qv.data": 0})


@pytest.mark.parametrize(("dtype", "element"), [(torch.int32, 5), (torch.int64, 6)])
def test_indices_and_qv_reach_both_passes_uncopied(mock, dtype, element):
    def step():
        q, qv = (randn(2, 70, 4, dim).requires_grad_() for dim in (16, 32))
        k, v = randn(2, 9, 2, 16), randn(2, 9, 2, 32)
        indices = torch.zeros(2, 2, 1, 8, dtype=dtype)[..., 1:6]
        fields = {"data": indices, "element": element, "entries": 5, "block_queries": 64}
        fields |= {"batch_stride": 16, "block_stride": 8, "head_stride": 0, "block_keys": 4}
        fields = {f"indices.{name}": value for name, value in fields.items()}
        out = flash_attn.flash_attn_func(q, k, v, indices=indices, index_block=(64, 4), qv=qv)
        mock.saw(qv=qv, **fields)
        torch.autograd.grad(out, (q, qv), out)
        mock.saw(qv=qv, **fields)

    step()
    with only_remembered_calls():
        step()


def test_packed_indices_have_no_batch_stride(mock):
    q, cu, indices = randn(9, 2, 16), ints(0, 4, 9), torch.zeros(9, 2, 3, dtype=torch.int32)
    flash_attn.flash_attn_varlen_func(q, q, q, cu, cu, 5, 5, indices=indices)
    strides = {"batch_stride": 0, "block_stride": 6, "head_stride": 3}
    mock.saw(**{f"indices.{name}": value for name, value in strides.items()})


def test_tensor_with_no_memory_is_refused(mock):
    q, sinks = randn(1, 3, 2, 16), torch.rand(2)
    flash_attn.flash_attn_func(q, q, q, s_aux=sinks)
    with pytest.raises(RuntimeError, match="s_aux is a TwoTensor with no memory of its own"):
        flash_attn.flash_attn_func(q, q, q, s_aux=TwoTensor(sinks, sinks.clone()))


def test_packed_paged_call(mock):
    q, k, v = (randn(*lead, 2, 16, dtype=torch.float16) for lead in ((9,), (5, 4), (5, 4)))
    cu_q, cu_k, table = ints(0, 4, 9), ints(0, 3, 10), ints(*range(8)).view(2, 4)[:, :3]
    out = flash_attn.flash_attn_varlen_func(
        q, k, v, cu_q, cu_k, 5, torch.tensor(7), causal=True, block_table=table
    )
    mock.saw(element=0, batch=2, q_rows=9, k_rows=4, k_batches=5, max_q=5, max_k=12, scale=0.25)
    mock.saw(q=q, k=k, out=out, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k)
    mock.saw(page_table=table, page_table_stride=4, pages_per_sequence=3, window_right=0)


def test_cache_call(mock):
    q, k, v, k_cache, v_cache = (randn(b, n, 2, 32) for b, n in [(2, 3)] * 3 + [(4, 20)] * 2)
    cos, sin = randn(30, 8, dtype=torch.float16), randn(30, 8, dtype=torch.float16)
    used, rows, pads = ints(4, 5), ints(3, 1), ints(1, 2)
    flash_attn.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cos, sin, used, rows, pads, num_splits=5
    )
    mock.saw(k_batches=4, seqused_k=used, batch_index=rows, leftpad_k=pads, splits=5)
    mock.saw(k=k_cache, v=v_cache, append_k=k, append_v=v, append_rows=3, append_cu_seqlens=0)
    mock.saw(append_rotary_cos=cos, append_rotary_sin=sin, append_rotary_element=0)
    mock.saw(append_rotary_rows=30, append_rotary_dim=16, append_rotary_interleaved=1)
    mock.saw(append_rotary_one_position=1, append_rotary_positions=0)


def test_float32_rotary_tables_are_not_converted(mock):
    x, (cos, sin) = randn(1, 3, 2, 16), torch.rand(2, 30, 8)
    flash_attn.flash_attn_with_kvcache(x, x, x, x, x, cos, sin, 0)
    mock.saw(append_rotary_cos=cos, append_rotary_sin=sin, append_rotary_element=3)


def test_sm_margin_reaches_both_passes(mock):
    q = randn(1, 3, 2, 16).requires_grad_()
    out = fa3.flash_attn_func(q, q, q, sm_margin=8)
    mock.saw(sm_margin=8)
    out.sum().backward()
    mock.saw(sm_margin=8, deterministic=0)


def test_fp8_call_with_packed_new_rows(mock):
    q, k, cache = (randn(*lead, 2, 32, dtype=torch.float8_e4m3fn) for lead in ((5,), (4,), (2, 9)))
    scales = torch.rand(2, 2), torch.rand(1).expand(2, 2), torch.rand(2, 2).T
    cu_q, cu_new, used_q, positions = ints(0, 2, 5), ints(0, 1, 4), ints(1, 2), ints(7, 8)
    request = Request(q, cache, cache, chunk=4, cu_seqlens_q=cu_q, seqused_q=used_q)
    request.k_new, request.v_new, request.cu_seqlens_new, request.seqused_k = k, k, cu_new, used_q
    request.rotary_cos = request.rotary_sin = randn(9, 8)
    request.rotary_positions, request.rotary_interleaved = positions, False
    request.q_descale, request.k_descale, request.v_descale = scales
    out, _ = execute.forward(request)
    assert out.dtype == torch.bfloat16
    mock.saw(element=2, chunk=4, seqused_q=used_q, append_cu_seqlens=cu_new, append_rows=4)
    mock.saw(append_rotary_positions=positions, append_rotary_one_position=0)
    mock.saw(append_rotary_element=1, append_rotary_interleaved=0)
    mock.saw(descale0=scales[0], descale1=scales[1], descale2=scales[2])


def test_backward_call(mock):
    q, k, v, out, dout = (randn(2, 5, 3, 16) for _ in range(5))
    dq, dk, dv = randn(2, 5, 3, 3, 16).unbind(2)
    lse, dlse, state = torch.rand(2, 3, 5), torch.rand(2, 3, 5), torch.tensor([1, 2])
    request = Request(q, k, v, dropout=0.5, rng_state=state, deterministic=True)
    delta = execute.backward(request, Backprop(out, lse, dout, dlse, dq, dk, dv))
    mock.saw(q=q, out=out, dout=dout, dq=dq, dk=dk, dv=dv, lse=lse, dlse=dlse, delta=delta)
    mock.saw(dropout=0.5, rng_state=state, deterministic=1)


def test_autograd_asks_for_delta_only_where_it_needs_it(mock):
    q, sinks = randn(2, 5, 3, 16).requires_grad_(), torch.zeros(3, requires_grad=True)
    for _ in range(4):  # the last ones are remembered
        flash_attn.flash_attn_func(q, q, q).backward(q)
        mock.saw(delta=0)
    flash_attn.flash_attn_func(q, q, q, s_aux=sinks).backward(q)
    with pytest.raises(AssertionError):
        mock.saw(delta=0)


def test_packed_gradient_is_written_in_place(mock):
    qkv = randn(2, 5, 3, 2, 16).requires_grad_()
    out = flash_attn.flash_attn_qkvpacked_func(qkv)
    (dqkv,) = torch.autograd.grad(out, qkv, torch.ones_like(out))
    mock.saw(k=qkv[:, :, 1], dq=dqkv[:, :, 0], dk=dqkv[:, :, 1], dv=dqkv[:, :, 2])


AWKWARD = {
    "odd head size": lambda rows: randn(2, rows, 2, 13),
    "odd address": lambda rows: randn(2, rows, 2, 24)[..., 1:17],
    "odd stride": lambda rows: randn(2, rows, 2, 17)[..., :16],
    "strided features": lambda rows: randn(2, rows, 16, 2).mT,
}


@pytest.mark.parametrize("make", AWKWARD.values(), ids=AWKWARD)
def test_awkward_tensors_are_staged(mock, make):
    q, k, v, dout = (make(5).requires_grad_() for _ in range(4))
    out = flash_attn.flash_attn_func(q, k, v)
    mock.saw(head_dim=16, value_dim=16, scale=q.shape[-1] ** -0.5)
    assert out.is_contiguous() and torch.equal(out, q)
    gradients = torch.autograd.grad(out, (q, k, v), dout)
    assert all(map(torch.equal, gradients, (dout, k, v)))


@pytest.mark.parametrize("make", AWKWARD.values(), ids=AWKWARD)
def test_awkward_cache_is_still_updated_in_place(mock, make):
    cache, new = make(9), make(2)
    expected = cache.clone()
    expected[:, 4:6] = new
    flash_attn.flash_attn_with_kvcache(new, cache, make(9), new, new, cache_seqlens=4)
    assert torch.equal(cache, expected)


def test_stride_of_a_single_head_causes_no_copy(mock):
    cache = randn(2, 9, 16).as_strided((2, 9, 1, 16), (144, 16, 1, 1))
    flash_attn.flash_attn_with_kvcache(randn(2, 1, 4, 16), cache, cache)
    mock.saw(**{"k.data": cache.data_ptr(), "k.head_stride": 0})


def test_workspace_is_supplied_and_kernels_are_recorded(mock):
    mock.set("workspace_bytes", 1000, ctypes.c_int64)
    q = randn(1, 3, 2, 16).requires_grad_()
    with flash_attn.record_kernels() as kernels:
        out = flash_attn.flash_attn_func(q, q, q)
        out.sum().backward()
    assert torch.equal(out, q)
    assert kernels == [
        ("hopper", "forward", "mock_forward"),
        ("portable", "backward", "mock_backward"),
    ]


@pytest.mark.parametrize(
    ("status", "remedy"),
    [
        (abi.NOT_BUILT, "unset that flag.*FLASH_ATTENTION_FORCE_BUILD=1"),
        (abi.NO_CODE, "fetch.*FLASH_ATTN_CUDA_ARCHS=120"),
        (abi.CUDA_ERROR, "$"),
    ],
)
def test_failure_gives_the_reason_and_the_remedy(mock, status, remedy):
    mock.set("status", status)
    q = randn(1, 3, 2, 16)
    with pytest.raises(RuntimeError, match=f"(?s)the mock's reason.*{remedy}"):
        flash_attn.flash_attn_func(q, q, q)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_tensors_never_reach_the_library(mock, batch, queries, keys):
    mock.set("status", abi.INVALID)
    q, k = (randn(batch, rows, 2, 16).requires_grad_() for rows in (queries, keys))
    out, lse, _ = flash_attn.flash_attn_func(q, k, k, return_attn_probs=True)
    assert out.shape == q.shape and (lse == math.inf).all()
    assert not any(t.any() for t in (out, *torch.autograd.grad(out.sum(), (q, k))))
