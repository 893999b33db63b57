"""Whole steps of transformers' models: under our implementation, activated, and as they come."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

import flash_attn
from flash_attn.benchmark import timing
from flash_attn.benchmark.measure import noting_failure
from flash_attn.benchmark.results import ACTIVATED, OURS, SDPA, Row
from flash_attn.benchmark.workloads import UNITS, usual_dtype

_LAYERS, _VOCABULARY, _NEW_TOKENS = 6, 8192, 8


@dataclass(frozen=True)
class Model:
    """The layers of a published model. `options` are further fields of its config."""

    name: str
    kind: str
    width: int
    mlp_width: int
    heads: int
    options: dict[str, Any]

    @property
    def is_encoder(self) -> bool:
        return "bert" in self.kind


_LLAMA = Model("Llama 3.2 1B", "llama", 2048, 8192, 32, {"num_key_value_heads": 8, "head_dim": 64})
_QWEN = Model("Qwen3 1.7B", "qwen3", 2048, 6144, 16, {"num_key_value_heads": 8, "head_dim": 128})
_GEMMA = Model(
    "Gemma 3 1B", "gemma3_text", 1152, 6912, 4, {"num_key_value_heads": 1, "sliding_window": 512}
)
_BERT = Model("BERT base", "bert", 768, 3072, 12, {})
# Its own special tokens lie outside the small vocabulary.
_TOKENS = {"bos_token_id": 1, "cls_token_id": 1, "eos_token_id": 2, "sep_token_id": 2}
_MODERNBERT = Model("ModernBERT base", "modernbert", 768, 1152, 12, _TOKENS)


@dataclass(frozen=True)
class Step:
    """A ragged batch has lengths that are spread evenly, from a fifth of `length` to all of it."""

    group: str
    model: Model
    batch: int
    length: int
    form: Literal["", "padded", "packed"] = ""  # the two forms of a ragged batch

    def __str__(self) -> str:
        ragged = "≤" if self.form else ""
        return f"{self.model.name}, {self.batch} x {ragged}{self.length} {self.form}".strip()


STEPS = (
    Step("training", _QWEN, 1, 32768),
    Step("training", _QWEN, 8, 4096, "padded"),
    Step("training", _LLAMA, 12, 2048, "packed"),
    Step("training", _GEMMA, 2, 8192),
    Step("training", _BERT, 128, 512, "padded"),
    Step("training", _MODERNBERT, 8, 4096, "padded"),
    Step("generation", _LLAMA, 1, 256),
    Step("generation", _LLAMA, 32, 1024, "padded"),
    Step("generation", _QWEN, 4, 16384, "padded"),
    Step("generation", _GEMMA, 1, 16384),
)


def measure_steps(groups: Sequence[str], device: torch.device, divisor: int) -> Iterator[Row]:
    """`divisor` shrinks the lengths and the widths."""
    for step in STEPS:
        if step.group in groups:
            shrunk = replace(step, batch=min(step.batch, 2), length=max(step.length // divisor, 8))
            yield _measure(shrunk if divisor > 1 else step, device, divisor)


def _measure(step: Step, device: torch.device, divisor: int) -> Row:
    """The contenders run in one order and then in the other, and each keeps its better time."""
    row = Row(step.group, str(step), UNITS[step.group])
    with noting_failure(row, OURS):
        model = _build(step.model, device, divisor)
        job = _job(step, model, _inputs(step, device, model.config.vocab_size))
        field = [
            (OURS, flash_attn.register_with_transformers()),
            (ACTIVATED, "sdpa"),
            (SDPA, "sdpa"),
        ]
        for name, implementation in (*field, *reversed(field)):
            model.set_attn_implementation(implementation)
            context = flash_attn.activate if name == ACTIVATED else nullcontext
            with noting_failure(row, name), context():
                time = 1e3 * timing.wall_seconds(job, device, repeat=2 if divisor == 1 else 1)
                row.figures[name] = min(time, row.figures.get(name, time))
    return row


def _build(model: Model, device: torch.device, divisor: int) -> Any:
    import transformers  # optional, and slow to import

    config = transformers.AutoConfig.for_model(
        model.kind,
        num_hidden_layers=_LAYERS if divisor == 1 else 1,
        hidden_size=model.width if divisor == 1 else 8 * model.heads,
        intermediate_size=max(model.mlp_width // divisor, 8),
        num_attention_heads=model.heads,
        vocab_size=_VOCABULARY // divisor,
        pad_token_id=0,
        **model.options,
    )
    auto: Any = transformers.AutoModelForCausalLM
    auto = transformers.AutoModelForMaskedLM if model.is_encoder else auto
    with device:
        return auto.from_config(config, dtype=usual_dtype(device))


def _inputs(step: Step, device: torch.device, vocabulary: int) -> dict[str, Tensor]:
    shortest = step.length // 5 + 1 if step.form else step.length
    lengths = torch.linspace(step.length, shortest, step.batch, device=device).long()
    positions = torch.arange(step.length, device=device).expand(step.batch, -1)
    tokens = torch.randint(1, vocabulary, positions.shape, device=device)
    real = positions < lengths[:, None]
    if step.form == "packed":
        return {"input_ids": tokens[real][None], "position_ids": positions[real][None]}
    real = real.flip(1) if step.group == "generation" else real
    return {"input_ids": tokens * real, "attention_mask": real.long()}


def _job(step: Step, model: Any, inputs: dict[str, Tensor]) -> Callable[[], None]:
    """It ends when the device has finished."""
    model.train(step.group == "training")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    labels = inputs["input_ids"].masked_fill(inputs["input_ids"] == 0, -100)
    options = {} if step.model.is_encoder else {"use_cache": False}

    def job() -> None:
        if model.training:
            model(**inputs, labels=labels, **options).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            model.generate(**inputs, min_new_tokens=_NEW_TOKENS, max_new_tokens=_NEW_TOKENS)
        torch.get_device_module(model.device).synchronize()

    return job
