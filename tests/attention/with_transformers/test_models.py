"""Small models under `register_with_transformers`, against eager attention in float32."""

import copy
from contextlib import nullcontext

import pytest
import torch

import flash_attn
from tests.attention.definition import within

library = pytest.importorskip("transformers")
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


def gemma3_with_an_image(inputs):
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 32, "patch_size": 8}
    config = library.Gemma3Config(
        text_config=TEXT, vision_config=vision, mm_tokens_per_image=16, image_token_index=99
    )
    inputs["input_ids"][:, 5:21] = 99
    inputs["token_type_ids"] = (inputs["input_ids"] == 99).long()
    inputs["pixel_values"] = torch.randn(2, 3, 32, 32)
    return library.AutoModelForImageTextToText, config


def gemma4(inputs):
    sizes = {"global_head_dim": 512, "vocab_size_per_layer_input": 100}
    return library.AutoModelForCausalLM, library.Gemma4TextConfig(**TEXT, **sizes)


def t5(inputs):
    inputs["labels"] = inputs["labels"][:, :30].contiguous()
    sizes = {"vocab_size": 100, "d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    sizes["feed_forward_proj"] = "gelu"  # rounding would switch a ReLU on or off
    config = library.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return library.AutoModelForSeq2SeqLM, config


def gpt_oss_with_sinks(inputs):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2}
    return library.AutoModelForCausalLM, library.GptOssConfig(**TEXT, **experts)


def causal_lm(kind, **options):
    def describe(inputs):
        sizes = {name: value for name, value in TEXT.items() if name != "layer_types"}
        config = library.AutoConfig.for_model(kind, **sizes | options, pad_token_id=0)
        return library.AutoModelForCausalLM, config

    return describe


def packed(describe):
    def describe_packed(inputs):
        del inputs["attention_mask"]
        inputs |= {"position_ids": torch.arange(100).view(2, 50) % 50 % 23, "use_cache": False}
        return describe(inputs)

    return describe_packed


def encoder(kind, **options):
    def describe(inputs):
        sizes = {name: TEXT[name] for name in list(TEXT)[:5]}
        config = library.AutoConfig.for_model(kind, **sizes | options, pad_token_id=0)
        return library.AutoModelForMaskedLM, config

    return describe


def qwen_vl(inputs):
    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1}
    vision |= {"out_hidden_size": 64, "window_size": 56, "fullatt_block_indexes": [1]}
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    text = {name: TEXT[name] for name in list(TEXT)[:6]} | {"rope_parameters": rope}
    config = library.Qwen2_5_VLConfig(text_config=text, vision_config=vision, image_token_id=99)
    inputs["input_ids"][:, 5:21] = 99
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == 99).long()
    inputs["pixel_values"] = torch.randn(128, 3 * 2 * 14 * 14)
    inputs["image_grid_thw"] = torch.tensor([[1, 8, 8], [1, 4, 16]])
    return library.AutoModelForImageTextToText, config


LLAMA = causal_lm("llama")
MODELS = {
    "padded": LLAMA,
    "packed": packed(LLAMA),
    "windowed": causal_lm("mistral"),
    "packed windows with a softcap": packed(causal_lm("gemma2", attn_logit_softcapping=0.1)),
    "sinks": gpt_oss_with_sinks,
    "wide heads": gemma4,
    "encoder": encoder("bert", attention_probs_dropout_prob=0.0, hidden_dropout_prob=0.0),
    "windowed encoder": encoder("modernbert", local_attention=16),
    "cross attention with a learnt bias": t5,
    "a mask with an image": gemma3_with_an_image,
    "a packed vision tower": qwen_vl,
    "computes with its mask": causal_lm("doge", keep_window_size=64),
}


def build(describe, device):
    """Our model, an eager one with the same weights, and a batch that is padded on the right."""
    mask = (torch.arange(50) < torch.tensor([[50], [41]])).long()
    inputs = {"input_ids": torch.randint(3, 99, (2, 50)), "attention_mask": mask}
    inputs["labels"] = inputs["input_ids"].masked_fill(mask == 0, -100)
    auto, config = describe(inputs)
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    ours, eager = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name).to(device)
        for name in (flash_attn.register_with_transformers(), "eager")
    )
    with torch.no_grad():
        for name, parameter in ours.named_parameters():
            parameter += 0.02 * torch.randn_like(parameter)  # zeros would hide the image
            if "q_norm" in name:  # Gemma-4 does not scale its scores, and fp16 would blur them
                parameter /= 16
    eager.load_state_dict(ours.state_dict())
    return ours, eager, inputs


def halves(on):
    return torch.autocast(on.device, torch.float16, enabled=on.needs_halves)


def assert_same_step(on, ours, eager, inputs):
    results = []
    for model in (ours, eager):
        with halves(on) if model is ours else nullcontext():
            output = model(**inputs)
        (output.loss * 256).backward()
        gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
        results.append({"logits": output.logits.float()} | gradients)
    assert {kernel.direction for kernel in on.kernels} == {"forward", "backward"}
    assert results[0].keys() == results[1].keys()
    floor = 1e-4 * max(wanted.norm() for wanted in results[1].values())  # a key's bias has none
    for name, wanted in results[1].items():
        error = (results[0][name] - wanted).norm() / (wanted.norm() + floor)
        within(error.item(), 0.05 if on.needs_halves else 1e-3, name)


@pytest.mark.parametrize("kind", MODELS)
def test_a_step_matches_eager_attention(on, kind):
    assert_same_step(on, *build(MODELS[kind], on.device))


def test_a_tower_keeps_its_images_apart_without_our_kernels():
    ours, eager, inputs = build(qwen_vl, "cpu")
    got, wanted = (model.double()(**inputs).logits for model in (ours, eager))
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-5)


def test_a_tower_makes_one_call_in_each_layer(on_device):
    ours, _, inputs = build(qwen_vl, on_device.device)
    with halves(on_device):
        ours(**inputs)
    assert len(on_device.kernels) == 2 + 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(on_device, reentrant):
    ours, eager, inputs = build(LLAMA, on_device.device)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(on_device, ours, eager, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["windowed", "packed", "encoder"])
@pytest.mark.parametrize("part", ["whole", "layers"])
def test_compiled(on_device, kind, part, monkeypatch):
    torch.compiler.reset()
    ours, eager, inputs = build(MODELS[kind], on_device.device)
    layers = [x for x in ours.modules() if isinstance(x, library.GradientCheckpointingLayer)]
    for module in [ours] if part == "whole" else layers:
        module.compile(
            backend="inductor" if on_device.device == "cuda" else "aot_eager", fullgraph=True
        )
    with monkeypatch.context() as patch, halves(on_device):
        patch.setattr("transformers.masking_utils.sdpa_mask", None)  # it makes quadratic masks
        ours(**inputs)
    assert_same_step(on_device, ours, eager, inputs)


@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize("cache", ["dynamic", "static", "compiled"])
def test_generation(on_device, cache, padding):
    """After padding on the right, the new tokens leave a hole in the mask."""
    torch.compiler.reset()
    ours, eager, inputs = build(
        causal_lm("gemma2", num_hidden_layers=4, eos_token_id=None), on_device.device
    )
    tokens, mask = inputs["input_ids"], inputs["attention_mask"]
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options["attention_mask"] = mask.flip(1) if padding == "left" else mask
    wanted = eager.generate(tokens, **options)
    if cache != "dynamic":
        options |= {"cache_implementation": "static", "disable_compile": cache == "static"}
    if cache == "compiled" and on_device.device == "cpu":
        options["compile_config"] = library.CompileConfig(True, backend="aot_eager", mode=None)
        options["compile_config"]._compile_all_devices = True
    forced = lambda _, scores: scores.scatter(1, wanted.sequences[:, _.shape[1], None], 1e4)  # noqa: E731
    ours = ours.half() if on_device.needs_halves else ours
    made = ours.generate(tokens, logits_processor=[forced], **options)
    got, right = torch.stack(made.logits).float(), torch.stack(wanted.logits)
    within(((got - right).norm() / right.norm()).item(), 5e-3, "logits")
    assert on_device.kernels


def test_offsets_from_a_collator_part_the_documents(on_device):
    ours, eager, inputs = build(LLAMA, on_device.device)
    tokens, offsets = inputs["input_ids"][:1], on_device.ints([0, 20, 50])
    positions = torch.cat([torch.arange(20), torch.arange(30)])[None].to(tokens.device)
    with halves(on_device):
        out = ours(tokens, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    wanted = eager(tokens[:, 20:]).logits
    within(((out.logits[:, 20:] - wanted).norm() / wanted.norm()).item(), 5e-3, "logits")


def test_weights_that_are_asked_for_come_from_eager_attention():
    ours, eager, inputs = build(LLAMA, "cpu")
    got, wanted = (model(**inputs, output_attentions=True).attentions for model in (ours, eager))
    torch.testing.assert_close(got, wanted)
    assert len(got) == 2


@pytest.mark.parametrize("kind", ["windowed", "sinks"])
def test_a_dtype_without_our_kernels_still_runs(on_device, kind):
    ours, eager, inputs = build(MODELS[kind], on_device.device)
    for model in (ours, eager):
        model.set_experts_implementation("eager")
        model.to(torch.float32 if on_device.device == "cuda" else torch.float64)
    torch.testing.assert_close(ours(**inputs).logits, eager(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert not on_device.kernels


def test_a_model_with_attention_classes_of_its_own_keeps_its_default():
    config = library.Data2VecVisionConfig(hidden_size=24, intermediate_size=8, num_hidden_layers=1)
    name = flash_attn.register_with_transformers()
    with pytest.warns(UserWarning, match="takes no registered attention, so it uses sdpa"):
        model = library.AutoModel.from_config(config, attn_implementation=name)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.real_gpu
@pytest.mark.parametrize("kind", ["padded", "packed", "windowed", "encoder"])
def test_no_layer_waits_for_the_gpu(on_gpu, kind):
    ours, _, inputs = build(MODELS[kind], "cuda")
    ours.config.use_cache = False  # a new cache of transformers waits in its first layer
    layers = [x for x in ours.modules() if isinstance(x, library.GradientCheckpointingLayer)]
    layers[0].register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    layers[-1].register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    try:
        with halves(on_gpu):
            ours(**inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(on_gpu.kernels) == len(layers)
