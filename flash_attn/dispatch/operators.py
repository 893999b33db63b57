"""`execute` as PyTorch operators, for the compiler, export and dispatch modes.

Each takes a request's fields in order, so the schemas follow from `Request` itself.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Any, get_args

import torch
from torch import Tensor

from flash_attn.core.checks import check
from flash_attn.core.request import FIELDS, Backprop, Request
from flash_attn.dispatch import execute

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    bool: "bool",
}


def schema_of(
    source: Callable[..., Any], mutates: Collection[str] = (), defaults: bool = False
) -> str:
    """The parameters of `source` in the dispatcher's notation."""
    arguments = []
    for name, parameter in inspect.signature(source).parameters.items():
        kind = _SCHEMA_TYPES[parameter.annotation]
        if name in mutates:
            kind = kind.replace("Tensor", f"Tensor({name}!)")
        has_default = defaults and parameter.default is not parameter.empty
        arguments.append(f"{kind} {name}={parameter.default}" if has_default else f"{kind} {name}")
    return ", ".join(arguments)


def define(
    name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """Register `flash_attn::<name>`. `fake` returns tensors of the right shapes and no values."""
    qualified = f"flash_attn::{name}"
    torch.library.define(qualified, schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(qualified, "default", real)
    torch.library.register_fake(qualified, fake)
    operator: Callable[..., Any] = getattr(torch.ops.flash_attn, name).default
    return operator


def define_composite(
    function: Callable[..., Any], mutates: Collection[str] = ()
) -> Callable[..., Any]:
    """Register `function` under its own name, as an operator that tracers look through."""
    qualified = f"flash_attn::{function.__name__}"
    results = ", ".join(["Tensor"] * (len(get_args(function.__annotations__["return"])) or 1))
    schema = f"({schema_of(function, mutates, defaults=True)}) -> ({results})"
    torch.library.define(qualified, schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(qualified, "CompositeImplicitAutograd", function)
    operator: Callable[..., Any] = getattr(torch.ops.flash_attn, function.__name__)
    return operator


def flatten(request: Request) -> list[Any]:
    """A request as an operator's arguments."""
    return [getattr(request, name) for name in FIELDS]


def _forward(*fields: Any) -> tuple[Tensor, Tensor | None]:
    return execute.forward(Request(*fields))


def _fake_forward(*fields: Any) -> tuple[Tensor, Tensor]:
    request = Request(*fields)
    sizes = check(request)
    return execute.new_out(request, sizes), execute.new_lse(request, sizes)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    request, given = Request(*arguments[: len(FIELDS)]), arguments[len(FIELDS) :]
    gradients = _new_gradients(request)
    return *gradients, execute.backward(request, Backprop(*given, *gradients))


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    request = Request(*arguments[: len(FIELDS)])
    return *_new_gradients(request), execute.new_lse(request, check(request))


def _new_gradients(request: Request) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (request.q, request.k, request.v)]


forward = define("forward", f"({schema_of(Request)}) -> (Tensor, Tensor)", _forward, _fake_forward)
append_and_forward = define(
    "append_and_forward",
    f"({schema_of(Request, mutates=('k', 'v'))}) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
)
# It returns the gradients rather than filling them: Inductor 2.4 would merge three empty buffers
# of one shape into one. The compiler removes the copies below.
_backward_operator = define(
    "backward",
    f"({schema_of(Request)}, Tensor out, Tensor lse, Tensor dout, Tensor? dlse)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)


def backward(request: Request, backprop: Backprop) -> Tensor:
    """`execute.backward` through the dispatcher."""
    given = backprop.out, backprop.lse, backprop.dout, backprop.dlse
    results: tuple[Tensor, ...] = _backward_operator(*flatten(request), *given)
    backprop.dq.copy_(results[0])
    backprop.dk.copy_(results[1])
    backprop.dv.copy_(results[2])
    return results[3]
