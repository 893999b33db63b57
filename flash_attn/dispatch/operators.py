"""`execute` as PyTorch operators, for the compiler, export and dispatch modes.

Each takes a request's fields in order, so the schemas follow from `Request` itself. Saved programs
pass the fields of release 0.1.0 and no others, so every later field comes last and has a default.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Any, get_args

import torch
from torch import Tensor

from flash_attn.core.checks import check
from flash_attn.core.optional_tensors import tensor_field
from flash_attn.core.request import FIELDS, Backprop, Request
from flash_attn.core.torch_compat import replaceable_library
from flash_attn.dispatch import execute

Operator = Callable[..., Any]

_NAMESPACE = "flash_attn"
_TAGS = (torch.Tag.pt2_compliant_tag,)
_REQUIRED_FIELDS = FIELDS.index("v_descale") + 1  # those of release 0.1.0
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    bool: "bool",
}
_libraries: list[torch.library.Library] = []  # dropping one would remove its operator


def _parameters(
    source: Callable[..., Any], mutates: Collection[str] = (), required: int = 0
) -> list[str]:
    """The parameters of `source` in the dispatcher's notation. The first few get no default."""
    declarations = []
    for index, (name, parameter) in enumerate(inspect.signature(source).parameters.items()):
        kind = _SCHEMA_TYPES[parameter.annotation]
        if name in mutates:
            kind = kind.replace("Tensor", f"Tensor({name}!)")
        optional = index >= required and parameter.default is not parameter.empty
        declarations.append(f"{kind} {name}={parameter.default}" if optional else f"{kind} {name}")
    return declarations


def _schema(parameters: list[str], results: int) -> str:
    return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * results)})"


def define(
    name: str,
    real: Operator,
    fake: Operator,
    results: int,
    mutates: Collection[str] = (),
    more: Collection[str] = (),
) -> Operator:
    """Register an operator over a request's fields, with `more` after the required ones.

    `fake` returns tensors of the right shapes and no values.
    """
    qualified = f"{_NAMESPACE}::{name}"
    parameters = _parameters(Request, mutates, _REQUIRED_FIELDS)
    parameters[_REQUIRED_FIELDS:_REQUIRED_FIELDS] = more
    torch.library.define(qualified, _schema(parameters, results), tags=_TAGS)
    torch.library.impl(qualified, "default", real)
    torch.library.register_fake(qualified, fake)
    operator: Operator = getattr(torch.ops.flash_attn, name).default
    return operator


def define_composite(function: Callable[..., Any], mutates: Collection[str] = ()) -> Operator:
    """Register `function` as an operator that tracers look through, under two names.

    Its own name is FlashAttention's, and saved programs hold it. Clients with a copy of that
    project's Python layer (Evo 2) define it too, before or after this import, and theirs wins.
    So the operator that is returned has `_wrapped` before that name.
    """
    results = len(get_args(function.__annotations__["return"])) or 1
    schema = _schema(_parameters(function, mutates), results)
    ours = f"_wrapped{function.__name__}"
    for name in (function.__name__, ours):
        if not hasattr(torch.ops.flash_attn, name):
            library = replaceable_library(_NAMESPACE, name)
            library.define(name + schema, tags=_TAGS)
            library.impl(name, function, "CompositeImplicitAutograd")
            _libraries.append(library)
    operator: Operator = getattr(torch.ops.flash_attn, ours)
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


_SAVED = ("Tensor out", "Tensor lse", "Tensor dout", "Tensor? dlse")


def _split_backward(arguments: tuple[Any, ...]) -> tuple[Request, tuple[Any, ...]]:
    end = _REQUIRED_FIELDS + len(_SAVED)
    request = Request(*arguments[:_REQUIRED_FIELDS], *arguments[end:])
    return request, arguments[_REQUIRED_FIELDS:end]


def backward_arguments(request: Request, backprop: Backprop) -> list[Any]:
    """A backward pass as its operator's arguments."""
    fields, saved = flatten(request), [backprop.out, backprop.lse, backprop.dout, backprop.dlse]
    return fields[:_REQUIRED_FIELDS] + saved + fields[_REQUIRED_FIELDS:]


def _backward(*arguments: Any, with_bias: bool = False) -> tuple[Tensor, ...]:
    request, saved = _split_backward(arguments)
    gradients = _new_gradients(request, with_bias)
    return *gradients, execute.backward(request, Backprop(*saved, *gradients))


def _fake_backward(*arguments: Any, with_bias: bool = False) -> tuple[Tensor, ...]:
    request, _ = _split_backward(arguments)
    return *_new_gradients(request, with_bias), execute.new_lse(request, check(request))


def _new_gradients(request: Request, with_bias: bool) -> list[Tensor]:
    names = ("q", "k", "v", "bias") if with_bias else ("q", "k", "v")
    tensors = [tensor_field(request, name) for name in names]
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


forward = define("forward", _forward, _fake_forward, results=2)
append_and_forward = define(
    "append_and_forward", _forward, _fake_forward, results=2, mutates=("k", "v")
)
# It returns the gradients rather than filling them: Inductor 2.4 would merge three empty buffers
# of one shape into one. The compiler removes the copies below.
backward = define("backward", _backward, _fake_backward, results=4, more=_SAVED)
# Saved programs expect four results of `backward`, so the bias's gradient needs another operator.
backward_with_bias = define(
    "backward_with_bias",
    lambda *arguments: _backward(*arguments, with_bias=True),
    lambda *arguments: _fake_backward(*arguments, with_bias=True),
    results=5,
    more=_SAVED,
)


def backward_into(request: Request, backprop: Backprop) -> Tensor:
    """`execute.backward` through the dispatcher."""
    operator = backward if backprop.dbias is None else backward_with_bias
    results: tuple[Tensor, ...] = operator(*backward_arguments(request, backprop))
    backprop.dq.copy_(results[0])
    backprop.dk.copy_(results[1])
    backprop.dv.copy_(results[2])
    if backprop.dbias is not None:
        backprop.dbias.copy_(results[3])
    return results[-1]
