"""A mixture of experts as grouped products: no loop over the experts, and nothing for the host to read."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.description import Experts
from .ops import Function, Ops

MAX_RECORDED_ROWS = 1024
"""A pass of up to this many rows may be replayed from a recording, and so must never wait for the host."""
GROUPED_ALIGNMENT = 16
"""torch's grouped product needs matrices whose sides are multiples of this many bytes."""
GATHER_TRAFFIC = 3
"""Gathering an expert's weights moves them this many times: it reads, writes and reads again."""


def route(scores: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """From the router's logits [rows, experts], return each row's chosen experts and their weights, [rows, chosen]."""
    scores = scores.sigmoid()
    biased = scores if experts.bias is None else scores + experts.bias
    chosen = biased.topk(experts.chosen, sorted=False).indices
    weights = scores.gather(1, chosen)
    if experts.normalised:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-6)
    return chosen, weights * experts.scale


def can_group(experts: Experts, rows: int) -> bool:
    """Whether to use torch's grouped product for a pass of this many rows."""
    weight = experts.down
    if weight.dtype == torch.float64 or any(size * weight.itemsize % GROUPED_ALIGNMENT for size in weight.shape[1:]):
        return False
    if weight.is_cuda:
        # Only Hopper and Blackwell have a kernel for it, in bf16. Elsewhere it reads its offsets on the host.
        has_kernel = weight.dtype == torch.bfloat16 and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
        return has_kernel or rows > MAX_RECORDED_ROWS
    return weight.is_cpu


def mixture(experts: Experts, ops: Ops) -> Function:
    """Build the block, from [rows, hidden] to [rows, hidden]. The weights are most of a model, so none is copied."""
    normalise = ops.norm(experts.norm)
    swiglu = ops.swiglu
    up = experts.up[0].mT
    down = experts.down.mT
    expert_count = len(experts.router)
    expert_ids = torch.arange(expert_count, device=ops.device)
    groups_short_passes = can_group(experts, 1)
    groups_long_passes = can_group(experts, MAX_RECORDED_ROWS + 1)

    # Each of these three returns the chosen experts' outputs, [rows, chosen, hidden].

    def sort_rows_by_expert(x: Tensor, chosen: Tensor) -> Tensor:
        sorted_experts, order = chosen.flatten().sort()
        ends = torch.searchsorted(sorted_experts, expert_ids, right=True, out_int32=True)
        inner = swiglu(F.grouped_mm(x.index_select(0, order // experts.chosen), up, offs=ends))
        outputs = F.grouped_mm(inner, down, offs=ends)
        return torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape)

    def gather_weights(x: Tensor, chosen: Tensor) -> Tensor:
        inner = swiglu(x[:, None, None] @ up[chosen])
        return (inner @ down[chosen])[:, :, 0]

    def run_all_experts(x: Tensor, chosen: Tensor) -> Tensor:
        outputs = (swiglu(x @ up) @ down).transpose(0, 1)
        return outputs.gather(1, chosen[..., None].expand(-1, -1, outputs.shape[2]))

    def mix(x: Tensor) -> Tensor:
        normed = normalise(x).to(up.dtype)
        chosen, weights = route(F.linear(normed, experts.router), experts)
        is_grouped = groups_long_passes if len(x) > MAX_RECORDED_ROWS else groups_short_passes
        if is_grouped:
            outputs = sort_rows_by_expert(normed, chosen)
        elif GATHER_TRAFFIC * chosen.numel() < expert_count:
            outputs = gather_weights(normed, chosen)
        else:
            outputs = run_all_experts(normed, chosen)
        return (outputs.to(x.dtype) * weights[..., None]).sum(dim=1)

    return mix
