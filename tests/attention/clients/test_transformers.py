"""Real models on our kernels, beside the same weights under eager attention in fp32."""

import pytest
import torch

from flash_attn.layers.rotary import RotaryEmbedding

SIZE = {
    "vocab_size": 200,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "eos_token_id": None,
}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 20},
    "gemma2": {"sliding_window": 20, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 64},
    "gpt_oss": {"sliding_window": 20, "num_local_experts": 2, "num_experts_per_tok": 2},
}
LENGTHS = [150, 61, 9]


@pytest.fixture(params=["flash_attention_2", "flash_attention_3", "flash_attention_4"])
def implementation(request):
    return request.param


@pytest.fixture(params=MODELS)
def models(request, transformers, implementation, on_device):
    if request.param == "gpt_oss" and implementation != "flash_attention_4":
        pytest.skip("transformers allows gpt-oss no other local implementation")

    def build(attention, dtype):
        config = transformers.AutoConfig.for_model(request.param, **SIZE, **MODELS[request.param])
        options = {"attn_implementation": attention, "dtype": dtype}
        return transformers.AutoModelForCausalLM.from_config(config, **options).to(on_device.device)

    ours, eager = build(implementation, torch.bfloat16), build("eager", torch.float32)
    for name, parameter in ours.named_parameters():
        if name.endswith("sinks"):  # large enough to take much of each row's weight
            torch.nn.init.uniform_(parameter, 1, 4)
    eager.load_state_dict(ours.state_dict())
    return ours, eager


def assert_near(got, wanted):
    assert (got.float() - wanted).norm() < 0.06 * wanted.norm()


def left_padded(on):
    mask = torch.arange(150, device=on.device) >= 150 - on.ints(LENGTHS)[:, None]
    return torch.randint(1, 200, (3, 150), device=on.device) * mask, mask


@pytest.mark.parametrize("batch", ["padded", "packed"])
def test_training(models, on_device, batch):
    (ours, eager), (tokens, mask) = models, left_padded(on_device)
    if batch == "padded":
        logits = ours(tokens, attention_mask=mask.long()).logits[mask]
    else:
        positions = (mask.cumsum(1) - 1)[mask]
        logits = ours(tokens[mask][None], position_ids=positions[None], use_cache=False).logits[0]
    wanted = eager(tokens, attention_mask=mask.long()).logits[mask]
    assert_near(logits, wanted)
    for result in (logits, wanted):
        torch.nn.functional.cross_entropy(result.float(), tokens[mask].roll(-1)).backward()
    for name, parameter in ours.named_parameters():
        if name.endswith(("0.self_attn.k_proj.weight", "sinks")):
            assert_near(parameter.grad, eager.get_parameter(name).grad)
    assert [kernel.direction for kernel in on_device.kernels] == 2 * ["forward"] + 2 * ["backward"]


def test_generation(models, on_device):
    (ours, eager), (tokens, mask) = models, left_padded(on_device)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    made = ours.generate(tokens, attention_mask=mask.long(), do_sample=False, **options)
    for b, length in enumerate(LENGTHS):
        wanted = eager(made.sequences[b : b + 1, 150 - length : -1]).logits[0, -1]
        assert_near(made.logits[-1][b], wanted)
    assert len(on_device.kernels) == 2 * 4


def test_from_pretrained_leaves_our_rotary_module_initialised(transformers, tmp_path):
    class Model(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.linear, self.rotary = torch.nn.Linear(2, 2), RotaryEmbedding(64, scale_base=512)
            self.post_init()

    saved, qkv = Model(transformers.PreTrainedConfig()), torch.randn(1, 9, 3, 1, 64)
    saved.save_pretrained(tmp_path)
    assert torch.equal(Model.from_pretrained(tmp_path).rotary(qkv.clone()), saved.rotary(qkv))
