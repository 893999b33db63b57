"""Stand-ins for tensors that kernels cannot address: misaligned, or with an odd head size."""

from dataclasses import replace

import torch
from torch import Tensor

from flash_attn.backends import layout
from flash_attn.core.request import Backprop, Request, Sizes

# Kernels that read an unaligned cache in place are slower in a prefill, which repays a copy of up
# to so many keys for each query.
_COPIED_KEYS_PER_QUERY = 32


def should_keep_cache(request: Request, sizes: Sizes) -> bool:
    """Whether k and v are a large cache that kernels can read in words, but not in vectors."""
    cached = request.seqused_k is not None or request.page_table is not None
    if not cached or request.q.element_size() == 1 or request.splits == 1:
        return False  # the last since an invariant call's kernel may not depend on its sizes
    caches = _tidy(request.k), _tidy(request.v)
    if all(map(layout.fits, caches)) or not all(layout.fits(x, layout.WORD) for x in caches):
        return False
    keys = min(_named_entries(request, sizes), sizes.k_batches) * sizes.k_rows
    return keys > _COPIED_KEYS_PER_QUERY * request.q.shape[:-2].numel()


def _named_entries(request: Request, sizes: Sizes) -> int:
    """How many pages or rows of a cache the call may use."""
    return sizes.batch if request.page_table is None else request.page_table.numel()


def _tidy(tensor: Tensor) -> Tensor:
    """PyTorch leaves any stride on an axis of extent one, which is no reason to copy."""
    return tensor.as_strided(tensor.shape, layout.broadcast_strides(tensor, tensor.dim()))


def _in_words(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views with the widest elements that all allow. A strided copy costs the same for any."""
    for word in (torch.int64, torch.int32):
        mask = layout.stride_mask(tensors[0], word.itemsize)
        if all(layout.fits(x, word.itemsize) and not x.storage_offset() & mask for x in tensors):
            return tuple(x.view(word) for x in tensors)
    return tuple(map(layout.indexable, tensors))


class Staging:
    """A call's tensors as kernels accept them. Only those that need it are copied.

    With `keeps_cache`, k and v stay as they are. Otherwise only the pages or rows that the call
    names are copied from a cache.
    """

    def __init__(self, request: Request, sizes: Sizes, keeps_cache: bool = False) -> None:
        self._mask = layout.stride_mask(request.k)
        self._written: list[tuple[Tensor, Tensor]] = []
        self.sizes = replace(
            sizes, head_dim=self._padded(sizes.head_dim), value_dim=self._padded(sizes.value_dim)
        )
        self._scattered: list[tuple[Tensor, Tensor, Tensor]] = []
        self.request = replace(request, q=self._input(request.q))
        if keeps_cache:
            self.request.k, self.request.v = _tidy(request.k), _tidy(request.v)
        else:
            self._stage_cache()
        if request.k_new is not None and request.v_new is not None:
            self.request.k_new = self._input(request.k_new)
            self.request.v_new = self._input(request.v_new)
        if request.qv is not None:
            self.request.qv = self._input(request.qv)

    def backprop(self, backprop: Backprop) -> Backprop:
        """The stand-ins of a backward pass."""
        return replace(
            backprop,
            out=self._input(backprop.out),
            dout=self._input(backprop.dout),
            dq=self.output(backprop.dq),
            dk=self.output(backprop.dk),
            dv=self.output(backprop.dv),
            dqv=None if backprop.dqv is None else self.output(backprop.dqv),
        )

    def output(self, tensor: Tensor) -> Tensor:
        """A stand-in for a result, which `write_back` copies to `tensor`."""
        request = self.request
        skips_rows = not request.seqused_q is request.seqused_k is request.leftpad_k is None
        return self._write_later(tensor, self._input(tensor) if skips_rows else self._room(tensor))

    def write_back(self) -> None:
        """Call after the launch."""
        for tensor, staged in self._written:
            to, values = _in_words(tensor, staged[..., : tensor.shape[-1]])
            to.copy_(values)
        for cache, entries, staged in self._scattered:
            first = torch.searchsorted(entries, entries)  # of an entry's copies, the one in use
            layout.indexable(cache)[entries] = layout.indexable(staged)[
                first, ..., : cache.shape[-1]
            ]

    def _stage_cache(self) -> None:
        request, appends = self.request, self.request.k_new is not None
        caches, named = (request.k, request.v), _named_entries(request, self.sizes)
        field = "batch_index" if request.page_table is None else "page_table"
        index = getattr(request, field)
        partly = named < self.sizes.k_batches and not all(layout.fits(_tidy(x)) for x in caches)
        if partly and index is None:
            caches, self.sizes.k_batches = (request.k[:named], request.v[:named]), named
        if not partly or index is None:
            request.k, request.v = map(self._input, caches)
            if appends:
                self._write_later(caches[0], request.k)
                self._write_later(caches[1], request.v)
            return
        # Sequences that share an entry share its copy. One that does not exist still does not.
        inside = index.clamp(0, self.sizes.k_batches - 1).contiguous()
        entries = inside.flatten().sort().values
        moved = torch.searchsorted(entries, inside, out_int32=True)
        setattr(request, field, torch.where(index == inside, moved, index))
        self.sizes.k_batches = named
        copies = [self._input(layout.indexable(x)[entries].view(x.dtype)) for x in caches]
        request.k, request.v = copies
        if appends:
            self._scattered += zip(caches, (entries, entries), copies, strict=True)

    def _padded(self, dim: int) -> int:
        return (dim + self._mask) & ~self._mask

    def _write_later(self, tensor: Tensor, staged: Tensor) -> Tensor:
        if staged.data_ptr() != tensor.data_ptr():
            self._written.append((tensor, staged))
        return staged

    def _room(self, tensor: Tensor) -> Tensor:
        """The tensor itself if kernels accept it, or else an empty stand-in."""
        *lead, dim = tensor.shape
        if dim == self._padded(dim) and layout.fits(view := _tidy(tensor)):
            return view
        return tensor.new_empty((*lead, self._padded(dim)))

    def _input(self, tensor: Tensor) -> Tensor:
        staged, dim = self._room(tensor), tensor.shape[-1]
        if staged.data_ptr() != tensor.data_ptr():
            values, to, padding = _in_words(tensor, staged[..., :dim], staged[..., dim:])
            to.copy_(values)
            padding.zero_()
        return staged
