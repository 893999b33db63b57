"""Seeded calls through the C interface. Fields are named as in flash_attn.h; the rest are zero."""

import itertools
import math
import random
from dataclasses import dataclass, field

ELEMENTS = {"fp16": 0, "bf16": 1, "e4m3": 2, "fp32": 3, "bool": 4, "int32": 5, "int64": 6}
AUTO, HOPPER, PORTABLE, PORTABLE_99K, TURING = range(5)
ABI_VERSION = 4
STREAM = 0x5EED
HEAD_SIZES = (32, 64, 96, 128, 192, 256)
_BYTES = {"fp16": 2, "bf16": 2, "e4m3": 1, "fp32": 4, "int32": 4, "int64": 8, "bool": 1, "bits": 4}


@dataclass(frozen=True)
class Buffer:
    """Device memory of the caller."""

    name: str
    offset: int
    bytes: int
    element: str
    values: tuple[int, ...] = ()  # of int32
    written: bool = False


@dataclass
class Call:
    name: str
    direction: str
    fields: dict = field(default_factory=dict)  # pointers are Buffers
    append: dict = field(default_factory=dict)
    descales: list[dict] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)

    def __getitem__(self, name):
        return self.fields.get(name, self.fields.get(f"attention.{name}", 0))

    @property
    def masked(self):
        return bool(self["masks.bias.data"] or self["masks.blocks.by_query.data"])

    @property
    def wide(self):
        return bool(max(self["head_dim"], self["value_dim"]) > 256 or self["qv.data"])

    @property
    def end(self):
        """Of the buffers, with a gap. The workspace starts here."""
        last = self.buffers[-1] if self.buffers else Buffer("", 0, 0, "")
        return (last.offset + last.bytes + 511) // 256 * 256


class _Maker:
    def __init__(self, rng, name, heads):
        self.rng, self.given_heads = rng, heads
        self.call = Call(name, "backward" if rng.random() < 0.4 else "forward")
        self.forward = self.call.direction == "forward"

    def chance(self, probability):
        return self.rng.random() < probability

    def size(self, most):
        """Spread over the orders of magnitude, and often at the edge of a tile."""
        size = math.exp(self.rng.uniform(0, math.log(most + 1)))
        if size > 64 and self.chance(0.5):
            size = size // 64 * 64 + self.rng.choice((-1, 0, 0, 1))
        return max(1, min(most, int(size)))

    def set(self, **fields):
        self.call.fields |= {f"attention.{name}": value for name, value in fields.items()}

    def buffer(self, name, count, element, values=(), written=False):
        made = Buffer(name, self.call.end, count * _BYTES[element], element, tuple(values), written)
        self.call.buffers.append(made)
        return made

    def ints(self, name, values):
        values = list(values)
        return self.buffer(name, len(values), "int32", values)

    def lengths(self, longest):
        ragged = self.chance(0.7)
        return [self.rng.randint(0, longest) if ragged else longest for _ in range(self.batch)]

    def offsets(self, name, longest):
        """Of packed sequences, and the rows of their tensors."""
        lengths = self.lengths(longest)
        if self.batch % 3 == 0:  # a skewed batch: most are short or empty
            lengths = [n if i % 9 == 1 else n % 20 * (i % 2) for i, n in enumerate(lengths)]
        offsets = self.ints(name, itertools.accumulate(lengths, initial=0))
        return offsets, max(1, offsets.values[-1] + self.rng.choice((0, 0, 37)))

    def tensor(self, name, shape, element, written=False):
        """`shape` is batches (0 if packed), rows, heads and size."""
        batches, rows, heads, dim = shape
        dim += self.rng.choice((0, 0, 0, 16))
        row, head = (dim, rows * dim) if self.chance(0.25) else (heads * dim, dim)
        entry = rows * heads * dim
        data = self.buffer(name.rpartition(".")[2], max(batches, 1) * entry, element, (), written)
        strides = {"batch_stride": entry if batches else 0, "row_stride": row, "head_stride": head}
        return {f"{name}.{key}": value for key, value in {"data": data, **strides}.items()}

    def choose_sizes(self):
        rng = self.rng
        self.element = rng.choices(("fp16", "bf16", "e4m3"), (3, 4, 2 if self.forward else 0))[0]
        self.cache_element = "e4m3" if self.forward and self.chance(0.18) else self.element
        self.widened = self.cache_element != self.element
        step = 16 // _BYTES[self.cache_element]
        odd = lambda: step * rng.randint(1, max(HEAD_SIZES) // step)  # noqa: E731
        self.dim = odd() if self.chance(0.2) else rng.choice(HEAD_SIZES)
        self.value_dim = odd() if self.chance(0.1) else self.dim
        if self.chance(0.1):
            self.dim, self.value_dim = 192, 128
        if self.element != "e4m3" and self.chance(0.1 if self.widened else 0.05):
            self.dim = self.value_dim = rng.choice((320, 512))
        self.latent = self.element != "e4m3" and self.chance(0.15 if self.widened else 0.04)
        if self.latent:
            self.dim, self.value_dim = rng.choice((32, 64)), rng.choice((256, 512))
        # A sparse model's sizes, with indices and plain scores.
        self.sparse = self.element != "e4m3" and self.chance(0.08)
        if self.sparse:
            self.dim, self.value_dim = rng.choice(((64, 64), (128, 128), (512, 512), (64, 512)))
            self.latent = self.dim < self.value_dim
        # A vision model's windows: short sequences under a bias.
        self.windows = self.cache_element != "e4m3" and not self.sparse and self.chance(0.1)
        if self.windows:
            self.dim = self.value_dim = rng.choice((32, 64, 128))
            self.latent = False
        self.kv_heads = rng.choice((1, 2, 3, 4, 8, 16))
        self.heads = self.kv_heads * rng.choice((1, 1, 2, 3, 4, 7, 8, 16, 71))
        self.heads, self.kv_heads = self.given_heads or (self.heads, self.kv_heads)
        self.batch = self.size(rng.choice((4, 32, 600)))
        self.longest_k = self.size(rng.choice((512, 8192, 131072)))
        few_queries = self.size(rng.choice((1, 4, 16)))
        self.longest_q = rng.choice((self.longest_k, self.size(16384), few_queries))
        if not self.windows and self.chance(0.15):  # a training step's
            self.longest_q = self.longest_k = rng.choice((1024, 2048, 4096, 8192))
        elif self.windows or self.chance(0.15):  # short sequences
            self.longest_q = self.longest_k = rng.choice((9, 16, 24, 32, 49, 64))
        self.batch = max(1, min(self.batch, 2**21 // max(self.longest_q, self.longest_k)))
        self.set(
            abi_version=ABI_VERSION,
            stream=STREAM,
            family=rng.choices((AUTO, HOPPER, PORTABLE, PORTABLE_99K), (14, 1, 3, 2))[0],
            element=ELEMENTS[self.element],
            batch=self.batch,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.dim,
            value_dim=self.value_dim,
        )

    def choose_scores(self):
        rng = self.rng
        windows = [(-1, -1), (-1, 0), (self.size(4096), 0), (self.size(512), self.size(512))]
        left, right = rng.choices(windows, (4, 4, 1, 1))[0]
        self.set(
            window_left=left,
            window_right=right,
            chunk=self.size(8192) if self.chance(0.05) else 0,
            scale=rng.choice((0.0, -0.1)) if self.chance(0.02) else self.dim**-0.5,
            softcap=30.0 if self.chance(0.25) and not self.sparse else 0.0,
        )
        if self.sparse:
            return
        if self.chance(0.1):
            self.set(dropout=0.1, rng_state=self.ints("rng_state", (rng.getrandbits(31), 0, 4, 0)))
        if self.chance(0.2):
            slopes = self.buffer("alibi_slopes", self.batch * self.heads, "fp32")
            self.set(alibi_slopes=slopes, alibi_batch_stride=rng.choice((0, self.heads)))

    def choose_queries(self, packed):
        batches, rows = self.batch, self.longest_q
        if packed:
            offsets, rows = self.offsets("cu_seqlens_q", self.longest_q)
            self.set(cu_seqlens_q=offsets)
            batches = 0
        if self.chance(0.07):
            self.set(seqused_q=self.ints("seqused_q", self.lengths(self.longest_q)))
        self.set(q_rows=rows, max_q=0 if self.chance(0.05) else self.longest_q)
        self.query_shape = (batches, rows, self.heads)

    def choose_keys(self, packed, cache):
        rng, batches, rows = self.rng, self.batch, self.longest_k
        if cache == "paged":
            rows = rng.choice((1, 16, 48, 256)) if self.longest_k < 2048 else 256
            columns = -(-self.longest_k // rows)
            columns = min(columns, max(1, 4096 // self.batch))
            batches = self.batch * columns
            table = self.ints("page_table", rng.sample(range(batches), batches))
            pages = {"page_table_stride": columns, "pages_per_sequence": columns}
            self.call.fields |= {"page_table": table, **pages}
        elif cache == "indexed":
            batches += 2
            index = self.ints("batch_index", rng.sample(range(batches), self.batch))
            self.call.fields["batch_index"] = index
        elif packed and not cache:
            offsets, rows = self.offsets("cu_seqlens_k", self.longest_k)
            self.set(cu_seqlens_k=offsets)
            batches = 0
        if cache or self.chance(0.07):
            self.set(seqused_k=self.ints("seqused_k", self.lengths(self.longest_k)))
        if cache and self.chance(0.15):
            self.set(leftpad_k=self.ints("leftpad_k", self.lengths(self.longest_k // 4)))
        self.set(k_rows=rows, k_batches=max(batches, 1), max_k=self.longest_k)
        self.key_shape = (batches, rows, self.kv_heads)

    def choose_append(self):
        rng, batches, rows, append = self.rng, self.batch, self.longest_q, self.call.append
        if self.call["cu_seqlens_q"]:
            append["cu_seqlens"], rows = self.offsets("cu_seqlens_new", rows)
            batches = 0
        append["rows"] = rows
        for name, dim in (("k", self.dim), ("v", self.value_dim)):
            tensor = self.tensor(f"new_{name}", (batches, rows, self.kv_heads, dim), self.element)
            append |= {key.removeprefix("new_"): value for key, value in tensor.items()}
        if self.chance(0.5):
            element, dim = rng.choice(("fp16", "bf16")), rng.choice((self.dim, self.dim // 4 * 2))
            for table in ("rotary_cos", "rotary_sin"):
                append[table] = self.buffer(table, self.longest_k * dim // 2, element)
            append |= {
                "rotary_element": ELEMENTS[element],
                "rotary_rows": self.longest_k,
                "rotary_dim": dim,
                "rotary_interleaved": rng.randint(0, 1),
                "rotary_one_position": 1 - rng.randint(0, 1),
            }

    def bias(self, name, extents, element, written=False):
        """An extent of 1 is broadcast."""
        fields, stride = {"element": ELEMENTS[element]}, 1
        for axis, extent in zip(("key", "query", "head", "batch"), reversed(extents), strict=True):
            fields[f"{axis}_stride"] = stride if extent > 1 else 0
            stride *= extent + -extent % 16 if axis == "key" and self.chance(0.8) else extent
        fields["data"] = self.buffer(name.rpartition(".")[2], stride, element, (), written)
        self.call.fields |= {f"{name}.{key}": value for key, value in fields.items()}

    def choose_bias(self):
        keys = self.call["k_rows"] * (self.call["pages_per_sequence"] or 1)
        extents = [self.rng.choice((1, n)) for n in (self.batch, self.heads, self.longest_q)]
        extents = [*(extents if math.prod(extents) * keys < 2**32 else (1, 1, 1)), keys]
        element = self.rng.choice((self.element, "fp32", "bool"))
        self.bias("masks.bias", extents, element)
        if not self.forward and element != "bool" and self.chance(0.6):
            self.bias("dbias", extents, element, written=True)

    def choose_block_mask(self):
        """Every block visits a partial block, skips one, and visits all the rest."""
        runs = [(0, 128, 0), (256, self.longest_k, -1), (0, 128, 1), (256, self.longest_q, -1)]
        blocks = {
            "by_query.data": self.ints("by_query", (0, 2)),
            "by_key.data": self.ints("by_key", (2, 4)),
            "runs": self.ints("runs", itertools.chain(*runs)),
            "run_count": len(runs),
            "bitmaps": self.buffer("bitmaps", 2 * 128 * 4, "bits"),
            "bitmap_count": 2,
        }
        self.call.fields |= {f"masks.blocks.{key}": value for key, value in blocks.items()}

    def choose_indices(self, packed):
        rng, (batches, rows, _) = self.rng, self.query_shape
        queries = 1 if packed else rng.choice((1, 1, 64, 128))
        keys, element = rng.choice((1, 1, 4, 64, 128)), rng.choice(("int32", "int64"))
        entries = self.size(min(-(-self.longest_k // keys), 2048))
        if self.sparse and self.value_dim <= 128:  # a few large blocks
            keys = rng.choice((64, 128))
            entries = self.size(self.longest_k // keys // 64 + 1)
        heads, blocks = rng.choice((1, self.kv_heads)), -(-rows // queries)
        entry = blocks * heads * entries
        fields = {
            "data": self.buffer("indices", max(batches, 1) * entry, element),
            "element": ELEMENTS[element],
            "batch_stride": entry if batches else 0,
            "block_stride": heads * entries,
            "head_stride": entries if heads > 1 else 0,
            "entries": entries,
            "block_queries": queries,
            "block_keys": keys,
        }
        self.set(**{f"indices.{key}": value for key, value in fields.items()})

    def add_tensors(self, prefix, names, written):
        shapes = {
            "q": (*self.query_shape, self.dim),
            "k": (*self.key_shape, self.dim),
            "v": (*self.key_shape, self.value_dim),
            "out": (*self.query_shape, self.value_dim),
            "qv": (*self.query_shape, self.value_dim),
        }
        out = "bf16" if self.element == "e4m3" else self.element
        elements = {"k": self.cache_element, "v": self.cache_element, "out": out}
        for name in names:
            element = elements.get(name, self.element)
            self.call.fields |= self.tensor(prefix + name, shapes[name], element, name in written)

    def statistic(self, name, written):
        batches, rows, heads = self.query_shape
        return self.buffer(name, max(batches, 1) * rows * heads, "fp32", (), written)

    def finish_forward(self, cache):
        fields = self.call.fields
        if cache and self.chance(0.5):
            self.choose_append()
        written = ("out", "k", "v") if self.call.append else ("out",)
        self.add_tensors("attention.", ("q", "k", "v", "out"), written)
        if self.latent:
            self.add_tensors("attention.", ("qv",), written=())
        fields["fp8_cache"] = int(self.cache_element != self.element)
        if self.chance(0.8):
            self.set(lse=self.statistic("lse", written=True))
        if self.chance(0.1):
            fields["sinks"] = self.buffer("sinks", self.heads, "fp32")
        fields |= {"blind_lse": math.inf, "splits": self.rng.choice((0,) * 12 + (1, 3, 500))}
        fields["invariant"] = int(fields["splits"] == 1)
        for name in "qkv" if self.cache_element == "e4m3" and self.chance(0.7) else "":
            data = self.buffer(f"{name}_descale", self.batch * self.kv_heads, "fp32")
            strides = {"batch_stride": self.kv_heads, "head_stride": 1}
            self.call.descales.append({"data": data, **strides})

    def finish_backward(self):
        self.add_tensors("attention.", ("q", "k", "v", "out"), written=())
        self.add_tensors("d", ("out", "q", "k", "v"), written=("q", "k", "v"))
        if self.latent:
            self.add_tensors("attention.", ("qv",), written=())
            self.add_tensors("d", ("qv",), written=("qv",))
        self.set(lse=self.statistic("lse", written=False))
        self.call.fields["delta"] = self.statistic("delta", written=True)
        self.call.fields["deterministic"] = int(self.chance(0.35))
        if self.chance(0.1):
            self.call.fields["dlse"] = self.statistic("dlse", written=False)

    def make(self):
        self.choose_sizes()
        self.choose_scores()
        packed, cached = not self.windows and self.chance(0.3), self.forward and self.chance(0.35)
        cache = self.rng.choice(("plain", "indexed", "paged", "paged")) if cached else None
        self.choose_queries(packed)
        self.choose_keys(packed, cache)
        takes_masks = not packed and (self.forward or not self.latent)
        if self.windows:
            self.choose_bias()
        elif self.sparse or (self.element != "e4m3" and self.chance(0.4 if self.latent else 0.12)):
            self.choose_indices(packed)
        elif takes_masks and self.element != "e4m3" and self.chance(0.4 if self.widened else 0.25):
            for choose in self.rng.sample(
                (self.choose_bias, self.choose_block_mask), self.rng.choice((1, 1, 2))
            ):
                choose()
        self.finish_forward(cache) if self.forward else self.finish_backward()
        if self.sparse and self.dim == self.value_dim:  # k is v
            keys = {name: x for name, x in self.call.fields.items() if "attention.k." in name}
            self.call.fields |= {name.replace(".k.", ".v."): x for name, x in keys.items()}
        self.call.fields["sm_margin"] = self.rng.choice((0,) * 8 + (16, 1000))
        self.set(top_left=int(not self.call.append and self.chance(0.05)))
        if self.forward:
            self.call.fields["allow_int8"] = int(self.chance(0.8))
        return self.call


def make_call(seed, heads=None):
    """A call that keeps the header's rules. Its GPU may still lack what it asks for."""
    return _Maker(random.Random(seed), f"call {seed}", heads).make()
