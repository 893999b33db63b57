"""A whole training step under transformers, with our attention and with `sdpa`."""

import torch

from flash_attn.benchmark import timing
from flash_attn.benchmark.measure import noting_failure
from flash_attn.benchmark.results import OURS, SDPA, Row
from flash_attn.benchmark.workloads import UNITS, usual_dtype

_TOKENS, _LAYERS = 16384, 4


def measure_training(device: torch.device, divisor: int) -> Row:
    """Forward, backward and AdamW. `divisor` shrinks the sequence and the widths."""
    tokens = _TOKENS // divisor
    row = Row("training", f"{_LAYERS} Llama layers, 1 x {tokens} h24/8 d128", UNITS["training"])
    for name, implementation in ((OURS, "flash_attention_2"), (SDPA, "sdpa")):
        with noting_failure(row, name):
            row.figures[name] = tokens / _step_seconds(implementation, tokens, device, divisor)
    return row


def _step_seconds(implementation: str, tokens: int, device: torch.device, divisor: int) -> float:
    import transformers  # optional, and slow to import

    config = transformers.AutoConfig.for_model(
        "llama",
        num_hidden_layers=_LAYERS,
        hidden_size=3072 // divisor,
        intermediate_size=8192 // divisor,
        num_attention_heads=24,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=32000 // divisor,
        max_position_embeddings=tokens,
        use_cache=False,
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation, dtype=usual_dtype(device)
        )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batch = torch.randint(config.vocab_size, (1, tokens), device=device)

    def step() -> None:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return timing.device_seconds(step, device)
