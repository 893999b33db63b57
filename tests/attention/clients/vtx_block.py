"""Evo 2's attention block on our kernels, beside itself without them. Takes a device's name."""

import sys

import torch

from tests.attention.clients.loading import CLIENTS

sys.path.append(str(CLIENTS))

# It must come first, as it does in Evo 2: it loads us through `flash_attn_2_cuda`.
from vortex.model.cache import InferenceParams
from vortex.model.model import AttentionBlock
from vortex.model.utils import dotdict

import flash_attn

device = sys.argv[1]
size = {"hidden_size": 256, "num_attention_heads": 4, "model_parallel_size": 1, "eps": 1e-6}
torch.manual_seed(0)
ours, plain = (
    AttentionBlock(dotdict(size, use_flash_attn=flash, params_dtype=torch.bfloat16), 0).to(device)
    for flash in (True, False)
)
plain.load_state_dict(ours.state_dict())
x = 3 * torch.randn(2, 70, 256, device=device, dtype=torch.bfloat16)


def assert_near(got, wanted):
    assert (got - wanted).float().norm() < 0.02 * wanted.float().norm()


with torch.no_grad(), flash_attn.record_kernels() as kernels:
    wanted = plain.inner_mha_cls(x)
    assert_near(ours.inner_mha_cls(x), wanted)
    params = InferenceParams(max_seqlen=128, max_batch_size=2)
    assert_near(ours.inner_mha_cls(x[:, :69], inference_params=params), wanted[:, :69])
    params.seqlen_offset = 69
    assert_near(ours.inner_mha_cls(x[:, 69:], inference_params=params), wanted[:, 69:])
print(len(kernels), "calls agree")
