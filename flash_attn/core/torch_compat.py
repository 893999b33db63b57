"""Every private name of torch that the package uses, each with a public fallback.

One wheel must outlive torch releases. The fallbacks are right, but slower.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flash_attn_dist import OLDEST_TORCH
from flash_attn_dist.support.values import numbers

TORCH_RELEASE = numbers(torch.__version__)[:2]
if TORCH_RELEASE < OLDEST_TORCH:
    raise ImportError(
        f"flash-attn needs torch 2.4 or later, but this is torch {torch.__version__}\n"
        "fix: pip install --upgrade torch"
    )


def _private(module: str, name: str, fallback: Any) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return fallback


def _maybe() -> bool:
    """Stands in for a test of a mode. "Yes" only sends a call by a slower route."""
    return True


def _public_stream(device: int) -> int:
    stream: int = torch.cuda.current_stream(device).cuda_stream
    return stream


def _public_library(namespace: str, name: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")


current_stream: Callable[[int], int] = _private(
    "torch._C", "_cuda_getCurrentRawStream", _public_stream
)
in_autocast: Callable[[], bool] = _private("torch._C", "_is_any_autocast_enabled", _maybe)
in_dispatch_mode: Callable[[], int] = _private("torch._C", "_len_torch_dispatch_stack", _maybe)
in_functorch: Callable[[], bool] = _private("torch._C", "_are_functorch_transforms_active", _maybe)
in_deterministic_mode: Callable[[], bool] = _private(
    "torch._C", "_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
flash_is_enabled: Callable[[], bool] = _private(
    "torch._C", "_get_flash_sdp_enabled", torch.backends.cuda.flash_sdp_enabled
)
in_jit_trace: Callable[[], bool] = _private("torch._C", "_is_tracing", torch.jit.is_tracing)

# A library for one operator, which a later `torch.library.custom_op` of that name replaces. With
# the fallback, that later definition fails instead.
replaceable_library: Callable[[str, str], torch.library.Library] = _private(
    "torch._library.custom_ops", "get_library_allowing_overwrite", _public_library
)

_BelowAutograd = _private("torch._C", "_AutoDispatchBelowAutograd", None)
_FunctionBase = _private("torch._C", "_FunctionBase", None)
_FunctionalTensor = _private("torch._subclasses.functional_tensor", "FunctionalTensor", ())


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the slow wrappers of its passes, for use outside functorch."""
    if node := getattr(function, "_backward_cls", None):
        node.apply = function.backward
    method = None if _FunctionBase is None else vars(_FunctionBase).get("apply")
    apply: Callable[..., Any] = function.apply if method is None else method.__get__(None, function)
    return apply


# Inductor's allocator. It skips the dispatcher, which is half of an allocation's time.
_empty_on_current_gpu = _private("torch._C._dynamo.guards", "_empty_strided_cuda", None)
_current_gpu = _private("torch._C", "_cuda_getDevice", torch.cuda.current_device)


def quick_allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """`torch.empty_strided` with these arguments, for use where no mode or tracer must see it."""
    public = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type != "cuda" or _empty_on_current_gpu is None:
        return public
    quick, index = partial(_empty_on_current_gpu, shape, strides, dtype), device.index
    if torch.cuda.device_count() == 1:
        return quick
    return lambda: quick() if _current_gpu() == index else public()


def in_forward_ad() -> bool:
    """Whether tensors can have tangents now."""
    return getattr(forward_ad, "_current_level", 0) >= 0


_tangents_enabled = _private("torch._C", "_is_fwd_grad_enabled", lambda: False)
_enable_tangents = _private("torch.autograd.forward_ad", "_set_fwd_grad_enabled", nullcontext)
_backward_task = _private("torch._C", "_current_graph_task_id", lambda: 0)


def serves_gradient() -> bool:
    """Whether a backward pass is running, or the forward pass of an autograd function.

    Nothing else shows that below a compiled graph or a client's function. Such a function turns
    forward mode off while it runs, as only inference mode also does.
    """
    if torch.is_inference_mode_enabled():
        return False
    return not _tangents_enabled() or _backward_task() != -1


@contextmanager
def below_pytorchs_autograd() -> Iterator[None]:
    """`no_grad` below a gradient rule in C++. If that may be recording, `serves_gradient` holds."""
    with _enable_tangents(not torch.is_grad_enabled() and _tangents_enabled()), torch.no_grad():
        yield


def in_transform() -> bool:
    """Whether `torch.func` or forward mode is at work. An old compiler cannot trace this."""
    if TORCH_RELEASE < (2, 8) and torch.compiler.is_dynamo_compiling():
        return False
    return in_functorch() or in_forward_ad()


def below_autograd(operator: Callable[..., Any], *arguments: Any) -> tuple[Tensor, ...]:
    """Call an operator without its autograd kernel."""
    if _BelowAutograd is not None:
        with _BelowAutograd():
            return tuple(operator(*arguments))
    with torch.inference_mode():
        results = operator(*arguments)
    return tuple(result.clone() for result in results)  # ordinary tensors again


def function_result(result: Tensor) -> Tensor:
    """What an autograd function's `forward` must return if the compiler traces it.

    Under torch 2.11 a result that is also an intermediate value, as after an in-place operation or
    a cast to its own dtype, gets a zero gradient. The compiler removes the copy again.
    """
    return result.clone() if torch.compiler.is_dynamo_compiling() else result


# Plain tensors, and what tracers put in their place.
_FakeTensor = _private("torch._subclasses.fake_tensor", "FakeTensor", ())
ORDINARY_TYPES = (Tensor, torch.nn.Parameter, _FakeTensor, _FunctionalTensor)

# Bound now, since users and `context_parallel` put other functions in its place.
pytorch_attention: Callable[..., Tensor] = _private(
    "torch._C._nn", "scaled_dot_product_attention", torch.nn.functional.scaled_dot_product_attention
)
# The `SDPBackend`, as a number, that PyTorch would choose for such arguments.
pytorch_choice: Callable[..., int] = _private("torch", "_fused_sdp_choice", lambda *_, **__: -1)


def in_context_parallel() -> bool:
    """Whether PyTorch's attention now runs a ring, over shards that it may have reordered."""
    if (module := sys.modules.get("torch.distributed.tensor")) is None:
        return False
    dispatcher = getattr(module.DTensor, "_op_dispatcher", None)
    handlers = getattr(dispatcher, "_custom_op_handlers", None)
    return handlers is None or FLASH_FORWARD in handlers


FLASH_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention.default
FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_backward.default
# What those two call, with the rows before the heads.
INNER_FLASH_FORWARD = torch.ops.aten._flash_attention_forward.default
INNER_FLASH_BACKWARD = torch.ops.aten._flash_attention_backward.default


def unused_dropout_results(q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The last three results of `FLASH_FORWARD`, in the form that the compiler expects."""
    has_state = FLASH_FORWARD._schema.returns[6].name == "rng_state" and not torch.version.hip
    shape, dtype = ((2,), torch.uint64) if has_state else ((), torch.int64)
    return q.new_empty(shape, dtype=dtype), q.new_empty((), dtype=dtype), q.new_empty(0)


def cudnn_forward(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """(out, lse) with the heads before the rows, from torch 2.9 on. The mask is at the top left."""
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention.default
    out, lse, *_ = operator(q, k, v, None, True, 0.0, is_causal, scale=scale)
    return out, lse.view(q.shape[:3])


def cudnn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, ...]:
    """(dq, dk, dv), likewise. None is an undefined tensor, and no dropout reads the seed."""
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default
    seed, sequences = q.new_empty((), dtype=torch.int64), (None, None, q.shape[2], k.shape[2])
    saved = q, k, v, out, lse.view(*q.shape[:3], 1), seed, seed, None
    return tuple(operator(dout, *saved, *sequences, 0.0, is_causal, scale=scale))


def argument_defaults(operator: Any) -> dict[str, Any]:
    """An operator's arguments in order, each with its default or None."""
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def composite_kernel(operator: Any) -> Callable[..., Any]:
    """`operator.decompose` without its slow search, for use outside tracers."""
    keys = _private("torch._C", "DispatchKey", None)
    if keys is None or not hasattr(operator, "_op_dk"):
        return operator.decompose
    return partial(operator._op_dk, keys.CompositeImplicitAutograd)


def forget_traced_kernels(operator: Any) -> None:
    """Tracers remember which of an operator's kernels serves each dispatch key."""
    getattr(operator, "_dispatch_cache", {}).clear()


def new_wrapper(cls: type[Tensor], shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor with no memory, whose class gets every operation in `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def aliases_argument(operator: Any) -> bool:
    """Whether an operator writes to an argument, or returns a view of one."""
    return any(argument.alias_info is not None for argument in operator._schema.arguments)


def traced_base(tensor: Tensor) -> Tensor:
    """What a view is a view of while the compiler removes mutations. Otherwise the tensor."""
    if not isinstance(tensor, _FunctionalTensor):
        return tensor
    base = getattr(tensor, "_inference_mode_base", None)
    base = tensor._base if base is None else base
    return tensor if base is None else base
