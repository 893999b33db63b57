"""Small models whose indexer chooses the keys, against eager attention in float32."""

from types import SimpleNamespace

import pytest
import torch

from flash_attn.dispatch.attend import attend
from tests.attention.definition import assert_close, attention, random_indices, within
from tests.attention.with_transformers.test_masks import draw, masking, ours  # noqa: F401
from tests.attention.with_transformers.test_models import build, causal_lm, library

pytestmark = [pytest.mark.beyond_turing, pytest.mark.leaves_hopper]

EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
INDEXER = {"index_topk": 8, "index_head_dim": 32, "index_n_heads": 16, "q_lora_rank": 32}
LATENT = {"kv_lora_rank": 32, "num_key_value_heads": 4, "head_dim": 16}
LATENT |= dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 16)
MODELS = {
    "glm_moe_dsa": EXPERTS | INDEXER | LATENT,
    "deepseek_v32": EXPERTS | INDEXER | LATENT,
    "deepseek_v4": {"o_lora_rank": 16, "o_groups": 2, "num_key_value_heads": 1}
    | EXPERTS | INDEXER | {"index_topk": 4, "layer_types": ["compressed_sparse_attention"]},
    "qwen4_text": {"indexer_head_dim": 64, "indexer_budget": 8, "layer_types": ["full_attention"]},
    "minimax_m3_vl_text": {"index_head_dim": 64, "index_n_heads": 2, "index_block_size": 8}
    | {"index_topk_blocks": 3, "layer_types": ["minimax_m3_sparse"], "mlp_layer_types": ["dense"]},
}  # fmt: skip
PADDINGS = {"none": slice(0), "left": slice(11), "right": slice(41, 50), "hole": slice(19, 26)}


@pytest.fixture
def requests(monkeypatch):
    """Those that the layers make. Making a quadratic mask fails."""
    seen = []
    spy = lambda request, *more: seen.append(request) or attend(request, *more)  # noqa: E731
    monkeypatch.setattr("flash_attn.api.transformers.attention.attend", spy)
    monkeypatch.setattr("flash_attn.api.transformers.mask.named_keys", None)
    monkeypatch.setattr("flash_attn.api.transformers.dense.plain", None)
    return seen


def built(kind, padding, device, monkeypatch, halves=False):
    """On a GPU only attention has 16 bits, so that the one layer chooses as the eager one does."""
    if kind not in library.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    options = MODELS[kind] | {"num_hidden_layers": 1, "eos_token_id": None}
    model, eager, inputs = build(causal_lm(kind, **options), device)
    inputs["attention_mask"].fill_(1)[1, PADDINGS[padding]] = 0
    real = inputs["attention_mask"].bool()
    inputs["labels"] = inputs["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100)
    if halves:
        functions, name = (
            library.AttentionInterface._global_mapping,
            model.config._attn_implementation,
        )
        layer = functions[name]

        def in_halves(module, q, k, v, *arguments, **given):
            return layer(module, q.half(), k.half(), v.half(), *arguments, **given)[0].float(), None

        monkeypatch.setitem(functions, name, in_halves)
    return model, eager, inputs


def assert_near(got, wanted, name, halves=False, floor=0):
    error = (got - wanted).norm() / (wanted.norm() + floor)
    within(error.item(), 1e-2 if halves else 1e-4, name)


def assert_sparse(requests):
    """Kernels may count a repeat twice, where eager attention counts it once."""
    assert requests and all(request.indices is not None for request in requests)
    for request in requests:
        entries = request.indices.sort().values
        assert entries.shape[-1] * request.index_keys < request.k.shape[1]
        assert not ((entries[..., 1:] == entries[..., :-1]) & (entries[..., 1:] >= 0)).any()


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_step_goes_through_indices(on_device, kind, padding, requests, monkeypatch):
    model, eager, inputs = built(
        kind, padding, on_device.device, monkeypatch, on_device.needs_halves
    )
    results = []
    for each in (model, eager):
        output = each(**inputs)
        (256 * output.loss).backward()
        gradients = {n: p.grad for n, p in each.named_parameters() if p.grad is not None}
        results.append({"logits": output.logits[inputs["attention_mask"].bool()]} | gradients)
    assert results[0].keys() == results[1].keys()
    floor = 1e-3 * max(wanted.norm() for wanted in results[1].values())  # some gradients cancel
    for name, wanted in results[1].items():
        assert_near(results[0][name], wanted, name, on_device.needs_halves, floor)
    assert_sparse(requests)
    if kind == "minimax_m3_vl_text":
        assert requests[0].index_keys == (8 if padding in ("none", "right") else 1)


@pytest.mark.parametrize("padding", ["none", "left", "hole"])
@pytest.mark.parametrize(
    ("kind", "cache"),
    [
        *((kind, "dynamic") for kind in MODELS),
        ("glm_moe_dsa", "static"),
        ("minimax_m3_vl_text", "static"),
    ],
)
def test_generation(kind, cache, padding, requests, monkeypatch):
    model, eager, inputs = built(kind, padding, "cpu", monkeypatch)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": inputs["attention_mask"], "disable_compile": True}
    options |= {"cache_implementation": "static"} if cache == "static" else {}
    got, wanted = (
        torch.stack(x.generate(inputs["input_ids"], **options).logits) for x in (model, eager)
    )
    assert_near(got, wanted, "logits")
    assert len(requests) >= 3 and all(request.indices is not None for request in requests)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["glm_moe_dsa", "minimax_m3_vl_text"])
def test_compiled(kind, monkeypatch):
    torch.compiler.reset()
    model, eager, inputs = built(kind, "left", "cpu", monkeypatch)
    model.compile(backend="aot_eager", fullgraph=True)
    got, wanted = (x(**inputs, use_cache=False).loss for x in (model, eager))
    assert_near(got, wanted, "the loss")


def test_without_our_kernels_the_choice_still_holds(monkeypatch):
    for kind in ("glm_moe_dsa", "minimax_m3_vl_text"):
        model, eager, inputs = built(kind, "left", "cpu", monkeypatch)
        got, wanted = (x.double()(**inputs).loss for x in (model, eager))
        assert_near(got, wanted, kind)


@pytest.mark.parametrize("size", [1, 8, 6])
def test_indices_honour_every_kind_of_mask(ours, size, requests):  # noqa: F811
    """Older releases of transformers hand over a mask too, which their indexer may have read."""
    module = SimpleNamespace(config=SimpleNamespace(index_block_size=size))
    for seed in range(60):
        given = draw(seed, "cpu")
        (queries, keys), mask = (given["q_length"], given["kv_length"]), ours.mask(**given)
        q, (k, v) = torch.randn(3, queries, 4, 8), torch.randn(2, 3, keys, 2, 8)
        indices = random_indices((3, queries, 1 if size == 1 else 2), -(-keys // size))
        named = (
            {"indices": indices[:, :, 0]}
            if size == 1
            else {"block_indices": indices.transpose(1, 2)}
        )
        if seed % 2:
            mask[:, 0]
        out, _ = ours.attention(module, *(x.transpose(1, 2) for x in (q, k, v)), mask, **named)
        keep = masking.eager_mask(**given) == 0
        assert_close(out, attention(q, k, v, keep=keep, indices=indices, index_block=(1, size))[0])


@pytest.mark.parametrize("padding", ["left", "right"])
def test_padding_sways_no_later_indexer_otherwise_than_in_eager(padding):
    """On transformers 5.17, MiniMax M3's indexer also ranks the keys of padding."""
    layers = {"layer_types": ["minimax_m3_sparse"] * 3, "mlp_layer_types": ["dense"] * 3}
    options = MODELS["minimax_m3_vl_text"] | layers | {"num_hidden_layers": 3}
    model, eager, inputs = build(causal_lm("minimax_m3_vl_text", **options), "cpu")
    inputs["attention_mask"].fill_(1)[1, PADDINGS[padding]] = 0
    real = inputs["attention_mask"].bool()
    assert_near(*(x(**inputs).logits[real] for x in (model, eager)), "logits")


def test_an_indexer_that_reads_no_mask_gets_eagers_results_at_padding(ours):  # noqa: F811
    from flash_attn.api.transformers.arguments import LAYER_MASK

    module = SimpleNamespace(config=SimpleNamespace(index_block_size=4))
    given = {"batch_size": 1, "q_length": 8, "kv_length": 8}
    given["attention_mask"] = torch.arange(8)[None] >= 3
    q, (k, v), mask = torch.randn(1, 4, 8, 8), torch.randn(2, 1, 2, 8, 8), ours.mask(**given)
    named = {"block_indices": torch.arange(2).expand(1, 2, 8, 2), LAYER_MASK: mask}
    out, _ = ours.attention(module, q, k, v, mask, **named)
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    wanted = (q @ k.mT / 8**0.5 + masking.eager_mask(**given)).softmax(3) @ v
    assert_close(out, wanted.transpose(1, 2))


def test_a_bias_written_into_the_mask_is_not_dropped(ours):  # noqa: F811
    mask, x = ours.mask(batch_size=1, q_length=3, kv_length=3), torch.randn(1, 1, 3, 8)
    mask[0, 0, 2, 1] = 0.5
    out, _ = ours.attention(None, x, x, x, mask, indices=torch.arange(3).expand(1, 3, 3))
    assert out[0, :, 0, 0].isnan().tolist() == [False, False, True]
