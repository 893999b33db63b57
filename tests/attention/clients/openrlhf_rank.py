"""One rank of OpenRLHF's way from a padded batch to its log-probabilities. Run by torchrun."""

import torch
import torch.distributed as dist

from tests.attention.clients.loading import load

ring = load("openrlhf.models.ring_attn_utils")
utils = load("openrlhf.models.utils", without=["deepspeed"])
# It only tells ring-flash-attn's transformers adapter the lengths, and that needs a GPU.
ring.update_ring_attn_params = lambda cu_seqlens: None

dist.init_process_group("gloo")
group = dist.group.WORLD
torch.manual_seed(0)
table = torch.randn(50, 50, requires_grad=True)  # a bigram model
tokens, weights = torch.randint(50, (3, 8)), torch.randn(3, 8)
mask = torch.arange(8) < torch.tensor([8, 3, 6])[:, None]  # an odd total, so one rank is padded

mine, _, following, padding, indices = ring.unpad_and_slice_tensor(tokens, mask.long(), group)
local = utils.log_probs_from_logits(table[mine], following)
assert "CrossEntropy" in str(local.grad_fn.next_functions[0][0].next_functions)
got = ring.gather_and_pad_tensor(local, group, padding, indices, 3, 8)
(got * weights).sum().backward()
dist.all_reduce(table.grad, dist.ReduceOp.SUM)

exact = table.detach().double().requires_grad_()
wanted = exact.log_softmax(1)[tokens, tokens.roll(-1, 1)] * mask
(wanted * weights).sum().backward()
torch.testing.assert_close(got, wanted.float())
torch.testing.assert_close(table.grad / 2, exact.grad.float())  # as data parallelism averages
print("agrees\n", end="", flush=True)
dist.destroy_process_group()
