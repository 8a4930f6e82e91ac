"""A vLLM plugin with plain torch code for the CPU kernels that the makers' CUDA wheel lacks.

The kernels decode greedily. vLLM's distributed code is left alone. Put this folder on PYTHONPATH.
"""

from unittest import mock

import torch
import torch.nn.functional as F

KERNELS = []


def kernel(function):
    KERNELS.append(function)
    return function


def requests(indices, starts):
    """For each request in a batch: its place there, its row in the tables, and its tokens' span."""
    starts = starts.tolist()
    rows = enumerate(indices.tolist())
    return [(place, row, starts[place], starts[place + 1]) for place, row in rows if row >= 0]


@kernel
def gather_block_table_cpu(table, output, indices, blocks, _padded):
    for place, row in enumerate(indices.tolist()):
        output[place, : blocks[row]] = table[row, : blocks[row]]


@kernel
def compute_slot_mapping_cpu(table, slots, indices, starts, positions, size, _enabled, padding):
    slots.fill_(padding)
    for _, row, start, end in requests(indices, starts):
        own = positions[start:end]
        slots[start:end] = table[row][own // size] * size + own % size


@kernel
def prepare_prefill_inputs_cpu(ids, _next, indices, starts, tokens, prompt_lengths, computed):
    for _, row, start, end in requests(indices, starts):
        if (done := int(computed[row])) < prompt_lengths[row]:
            ids[start:end] = tokens[row, done : done + end - start]


@kernel
def prepare_pos_seq_lens_cpu(indices, starts, computed, positions, lengths):
    lengths[len(indices) :] = 0
    for place, row, start, end in requests(indices, starts):
        done = int(computed[row])
        lengths[place] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, indices, last, starts, lengths, prompt_lengths, *_):
    for place, row, _, end in requests(indices, starts):
        if lengths[place] > prompt_lengths[row]:
            ids[end - 1] = last[row].item()
    return starts[1 : len(indices) + 1].long() - 1


@kernel
def post_update_cpu(indices, computed, last, _bins, sampled, kept, rejected, starts, tokens, total):
    for place, row in enumerate(indices.tolist()):
        if row < 0:
            continue
        if kept[place] > 0:
            last[row] = tokens[row, total[row]] = sampled[place, 0]
            total[row] += 1
        queried = 0 if starts is None else starts[place + 1] - starts[place]
        computed[row] += queried - rejected[place]


@kernel
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **_options):
    used, size = slots >= 0, key_cache.shape[2]
    blocks, offsets = slots[used] // size, slots[used] % size
    key_cache[blocks, :, offsets] = key[: len(slots)][used]
    value_cache[blocks, :, offsets] = value[: len(slots)][used]


@kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    starts = query_start_loc.tolist()
    for place, length in enumerate(seq_lens.tolist()[: len(starts) - 1]):
        start, end = starts[place : place + 2]
        blocks = block_table[place, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - end + start)
        output[start:end] = F.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def prepack_moe_weight(weight, output, _isa):
    output.copy_(weight)


def cpu_fused_moe(output, x, gate_up, down, gate_up_bias, down_bias, weights, ids, skip, act, _isa):
    """As in vLLM's csrc/cpu/cpu_fused_moe.cpp, an id is an index into this rank's experts."""
    assert (gate_up_bias, down_bias, skip, act) == (None, None, False, "silu")
    total = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = F.linear(x[tokens], gate_up[expert]).chunk(2, -1)
        rows = F.linear(F.silu(gate) * up, down[expert]) * weights[tokens, choices, None]
        total.index_add_(0, tokens, rows)
    output.copy_(total)


def register():
    from vllm import _cpu_ops
    from vllm.platforms.cpu import CpuPlatform

    check = CpuPlatform.check_and_update_config.__func__

    def check_without_triton(cls, config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            check(cls, config)

    # The standalone runner is the one that needs no Triton.
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda _: True)
    CpuPlatform.check_and_update_config = classmethod(check_without_triton)
    for function in KERNELS:
        setattr(_cpu_ops, function.__name__, function)
    torch.ops._C.prepack_moe_weight = prepack_moe_weight
    torch.ops._C.cpu_fused_moe = cpu_fused_moe
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None
    # Layers look these up, but do not call them when custom_ops is none.
    torch.ops._C.gelu_new = torch.ops._C.silu_and_mul = None
