"""Small models under `register_with_transformers`, against eager attention in float32."""

import copy

import pytest
import torch

import flash_attn
from tests.attention.definition import within

pytestmark = [pytest.mark.beyond_turing, pytest.mark.leaves_hopper]

TEXT = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
}


def gemma3_with_an_image(library, inputs):
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 32, "patch_size": 8}
    config = library.Gemma3Config(
        text_config=TEXT, vision_config=vision, mm_tokens_per_image=16, image_token_index=99
    )
    inputs["input_ids"][:, 5:21] = 99
    inputs["token_type_ids"] = (inputs["input_ids"] == 99).long()
    inputs["pixel_values"] = torch.randn(2, 3, 32, 32)
    return library.AutoModelForImageTextToText, config


def gemma4(library, inputs):
    sizes = {"global_head_dim": 512, "vocab_size_per_layer_input": 100}
    return library.AutoModelForCausalLM, library.Gemma4TextConfig(**TEXT, **sizes)


def t5(library, inputs):
    inputs["labels"] = inputs["labels"][:, :30].contiguous()
    sizes = {"vocab_size": 100, "d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = library.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return library.AutoModelForSeq2SeqLM, config


def gpt_oss_with_sinks(library, inputs):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2}
    return library.AutoModelForCausalLM, library.GptOssConfig(**TEXT, **experts)


@pytest.mark.parametrize("describe", [gemma3_with_an_image, gemma4, t5, gpt_oss_with_sinks])
def test_model_matches_eager_attention(on, describe):
    library = pytest.importorskip("transformers")
    mask = (torch.arange(50) < torch.tensor([[50], [41]])).long()
    inputs = {"input_ids": torch.randint(3, 99, (2, 50)), "attention_mask": mask}
    inputs["labels"] = inputs["input_ids"].masked_fill(mask == 0, -100)
    auto, config = describe(library, inputs)
    inputs = {name: tensor.to(on.device) for name, tensor in inputs.items()}
    ours, eager = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name).to(on.device)
        for name in (flash_attn.register_with_transformers(), "eager")
    )
    with torch.no_grad():
        for name, parameter in ours.named_parameters():
            parameter += 0.02 * torch.randn_like(parameter)  # zeros would hide the image
            if "q_norm" in name:  # Gemma-4 does not scale its scores, and fp16 would blur them
                parameter /= 16
    eager.load_state_dict(ours.state_dict())

    results, on_gpu = [], on.device == "cuda"
    for model in (ours, eager):
        with torch.autocast(on.device, torch.float16, enabled=on_gpu and model is ours):
            output = model(**inputs)
        (output.loss * 256).backward()
        gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
        results.append({"logits": output.logits.float()} | gradients)
    assert {kernel.direction for kernel in on.kernels} == {"forward", "backward"}
    assert results[0].keys() == results[1].keys()
    floor = 1e-4 * max(wanted.norm() for wanted in results[1].values())  # a key's bias has none
    for name, wanted in results[1].items():
        error = (results[0][name] - wanted).norm() / (wanted.norm() + floor)
        within(error.item(), 0.05 if on_gpu else 1e-3, name)
