"""The launches of calls whose cost must follow their real lengths, and not a buffer's size."""

from itertools import accumulate

import pytest

from tests.stand_in import workspace
from tests.stand_in.calls import ABI_VERSION, ELEMENTS, STREAM, Buffer, Call
from tests.stand_in.gpus import GPUS
from tests.stand_in.harness import INVALID, OK

pytestmark = pytest.mark.slow


class Described:
    """A causal bf16 call. A plan reads no device memory, so the buffers need not hold anything."""

    def __init__(self, direction, batch, heads, dims, **fields):
        self.call = Call("described", direction)
        self.set(abi_version=ABI_VERSION, stream=STREAM, element=ELEMENTS["bf16"], scale=0.1)
        self.set(window_left=-1, window_right=0, batch=batch, heads=heads[0], kv_heads=heads[1])
        self.set(head_dim=dims[0], value_dim=dims[1], lse=self.buffer(), **fields)

    def set(self, **fields):
        self.call.fields |= {f"attention.{name}": value for name, value in fields.items()}

    def buffer(self, values=()):
        self.call.buffers.append(Buffer("", self.call.end, 256, "int32", values))
        return self.call.buffers[-1]

    def tensor(self, name, rows, heads, dim):
        strides = {
            "batch_stride": rows * heads * dim,
            "row_stride": heads * dim,
            "head_stride": dim,
        }
        fields = {"data": self.buffer(), **strides}
        self.call.fields |= {f"{name}.{key}": value for key, value in fields.items()}


def cached(batch, rows, heads, capacity, dims=(128, 128), widths=None, mask=False, **fields):
    """Over pages of 16 keys. `widths` are those of an unaligned cache."""
    sizes = {"q_rows": rows, "k_rows": 16, "k_batches": batch * capacity // 16}
    made = Described("forward", batch, heads, dims, **sizes)
    made.set(seqused_k=made.buffer())
    for name, dim in {"q": dims[0], "out": dims[1], **({"qv": 512} if 512 in dims else {})}.items():
        made.tensor(f"attention.{name}", rows, heads[0], dim)
    for name, dim in zip("kv", widths or dims, strict=True):
        made.tensor(f"attention.{name}", 16, heads[1], dim)
        fields[f"{name}_dim"] = dim if widths else 0
    if mask:
        bias = {"data": made.buffer(), "element": ELEMENTS["bool"], "key_stride": 1}
        fields |= {f"masks.bias.{key}": value for key, value in bias.items()}
    made.call.fields |= {
        "page_table": made.buffer(),
        "pages_per_sequence": capacity // 16,
        **fields,
    }
    return made.call


def packed(direction, lengths, longest):
    batch, rows, offsets = len(lengths), sum(lengths), tuple(accumulate(lengths, initial=0))
    sizes = {"q_rows": rows, "k_rows": rows, "k_batches": 1, "max_q": longest, "max_k": longest}
    made = Described(direction, batch, (16, 16), (128, 128), **sizes)
    made.set(cu_seqlens_q=made.buffer(offsets), cu_seqlens_k=made.buffer(offsets))
    for name in ("q", "k", "v", "out"):
        for prefix in ("attention.", "d") if direction == "backward" else ("attention.",):
            made.tensor(prefix + name, 0, 16, 128)
    made.call.fields |= {"delta": made.buffer()} if direction == "backward" else {}
    return made.call


def outcomes(harness, *calls, gpu="H100"):
    found = harness.run(GPUS[gpu], calls, any_cubin=True)
    assert [outcome.status for outcome in found] == [OK] * len(calls), found[0].message
    return found


def stems(outcome):
    return [launch.kernel.partition("_bf16")[0] for launch in outcome.launches]


def main_fields(outcome):
    return next(k.parameters[0] for k in outcome.launches if k.kernel == outcome.kernel)


@pytest.mark.parametrize(
    ("gpu", "shape", "dims", "kernel"),
    [
        ("H100", (1, 2048, (32, 8)), (128, 128), "hopper_forward_fp8_cache"),
        ("H100", (16, 8, (64, 8)), (128, 128), "hopper_forward_fp8_cache"),
        ("H100", (64, 1, (16, 1)), (64, 512), "hopper_wide_forward_fp8_cache"),
        ("RTX4090", (1, 2048, (32, 8)), (128, 128), "portable_forward_fp8_cache"),
    ],
)
def test_an_fp8_cache_needs_no_workspace_for_its_capacity(full, gpu, shape, dims, kernel):
    calls = (cached(*shape, capacity, dims, fp8_cache=1) for capacity in (1 << 17, 1 << 20))
    small, large = outcomes(full, *calls, gpu=gpu)
    assert kernel in stems(small) and stems(small) == stems(large)
    assert small.workspace_bytes == large.workspace_bytes < 280 << 20
    assert list(workspace.faults(large)) == []


@pytest.mark.parametrize("gpu", ["H100", "RTX4090"])
@pytest.mark.parametrize(
    ("rows", "window", "copied"), [(2048, -1, 4096), (2048, 1023, 4096), (2048, 63, 0), (64, -1, 0)]
)
def test_only_keys_that_many_queries_read_are_widened_ahead(full, gpu, rows, window, copied):
    call = cached(1, rows, (32, 8), 4096, fp8_cache=1, **{"attention.window_left": window})
    (outcome,) = outcomes(full, call, gpu=gpu)
    assert any(k.kernel.startswith("widen") for k in outcome.launches) == bool(copied)
    assert main_fields(outcome)["widened.keys_per_query"] * rows == copied
    assert list(workspace.faults(outcome)) == []


def test_a_small_chunk_over_an_fp8_cache_gets_enough_jobs(full):
    (outcome,) = outcomes(full, cached(1, 512, (32, 8), 32768, fp8_cache=1))
    assert main_fields(outcome)["schedule.count"] == 128


@pytest.mark.parametrize(
    ("rows", "options", "kernel"),
    [
        (1, {}, "portable_decode"),
        (4, {"mask": True}, "portable_decode_general"),
        (16, {"mask": True, "fp8_cache": 1}, "portable_fp8_decode_general"),
        (1, {"dims": (104, 104), "widths": (100, 100)}, "portable_decode_general"),
        (1, {"dims": (112, 112)}, "portable_decode_general"),
    ],
)
def test_decode_is_one_kernel_and_a_merge(full, rows, options, kernel):
    (outcome,) = outcomes(full, cached(16, rows, (32, 8), 8192, **options))
    page_check = ["mark_indices"] * bool(outcome.call.masked)
    assert stems(outcome) == [kernel, "merge", *page_check]


@pytest.mark.parametrize(
    ("dim", "fp8", "blocks"), [(128, 0, 128), (128, 1, 256), (64, 0, 256), (256, 0, 256)]
)
def test_decode_has_two_blocks_on_an_sm_where_one_cannot_saturate_memory(full, dim, fp8, blocks):
    (outcome,) = outcomes(full, cached(1, 1, (64, 16), 32768, (dim, dim), fp8_cache=fp8))
    assert outcome.launches[0].blocks == blocks


@pytest.mark.parametrize(
    ("batch", "fp8", "kernel"),
    [(1, 0, "portable_decode"), (64, 0, "hopper_forward"), (64, 1, "portable_fp8_decode")],
)
def test_a_draft_of_two_tiles_is_decoded_over_a_small_or_an_fp8_cache(full, batch, fp8, kernel):
    (outcome,) = outcomes(full, cached(batch, 4, (28, 4), 4096, fp8_cache=fp8))
    assert kernel in stems(outcome)


@pytest.mark.parametrize(("keys", "kernels"), [(1000, []), (4000, ["merge"])])
def test_a_short_cache_without_lengths_needs_no_merge(full, keys, kernels):
    made = Described("forward", 1, (32, 8), (128, 128), q_rows=1, k_rows=keys, k_batches=1)
    for name, shape in {"q": (1, 32), "out": (1, 32), "k": (keys, 8), "v": (keys, 8)}.items():
        made.tensor(f"attention.{name}", *shape, 128)
    (outcome,) = outcomes(full, made.call)
    assert stems(outcome) == ["portable_decode", *kernels]


@pytest.mark.parametrize(
    ("batch", "length", "kernels"),
    [
        (1, 192, ["portable_forward_short"]),
        (1, 193, ["hopper_forward"]),
        (8, 128, ["zero_counter", "hopper_forward"]),
    ],
)
def test_a_tiny_call_takes_the_short_kernel(full, batch, length, kernels):
    (outcome,) = outcomes(full, packed("forward", [length] * batch, length))
    assert stems(outcome) == kernels


@pytest.mark.parametrize("widths", [(101, 100), (96, 100), (100, 0)], ids=str)
def test_an_unaligned_cache_must_round_up_to_the_head_sizes(full, widths):
    call = cached(1, 1, (8, 2), 64, (104, 104), (100, 100))
    call.fields |= {"k_dim": widths[0], "v_dim": widths[1]}
    (outcome,) = full.run(GPUS["H100"], [call])
    assert outcome.status == INVALID and "k_dim and v_dim" in outcome.message


def test_rows_that_neighbours_share_are_not_evicted_first(full):
    calls = (cached(16, 1, (16, 16), 4096, (dim, dim)) for dim in (96, 72))
    assert [main_fields(o)["shares.most_evicted"] > 0 for o in outcomes(full, *calls)] == [1, 0]


def test_keys_are_split_in_any_batch(full):
    shapes = (4097, 1), (50000, 1), (3000, 8)
    calls = (cached(batch, rows, (16, 2), 1 << 18) for batch, rows in shapes)
    first, second, drafts = outcomes(full, *calls)
    assert main_fields(first)["shares.count"] == main_fields(second)["shares.count"] > 1
    assert stems(drafts) == ["split", "hopper_forward", "merge"]


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("lengths", "longest"),
    [
        ([2048] * 4 + [0] * 1024, 2048),
        ([8192] + [2] * 20000, 8192),
        ([16] * 20000, 0),
        ([129, 0] * 999, 0),
    ],
    ids=["a zero tail", "one long among many short", "no hint", "barely long"],
)
def test_short_and_long_sequences_each_get_their_kernels(full, direction, lengths, longest):
    (outcome,) = outcomes(full, packed(direction, lengths, longest))
    assert list(workspace.faults(outcome)) == []
    assert stems(outcome)[:2] == ["sort", f"portable_{direction}_short"]
    assert outcome.kernel.startswith(f"hopper_{direction}")


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_longer_tail_of_offsets_costs_only_its_ranks(full, direction):
    """The rows bound the sequences that can have work."""
    few, many = outcomes(
        full, *(packed(direction, [2048] * 4 + [0] * tail, 2048) for tail in (20000, 120000))
    )
    assert many.workspace_bytes - few.workspace_bytes <= 41 * 100000
    assert [k.blocks for k in few.launches] == [k.blocks for k in many.launches]


@pytest.mark.parametrize(
    ("batch", "usual", "longest"), [(420, 77, 560), (85, 355, 2988), (256, 64, 64)]
)
def test_a_usual_batch_is_not_sorted(full, batch, usual, longest):
    shape = [usual] * (batch - 1) + [longest], longest
    for outcome in outcomes(full, packed("forward", *shape), packed("backward", *shape)):
        assert "sort" not in stems(outcome)
