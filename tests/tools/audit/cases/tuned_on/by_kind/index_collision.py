"""Faults of the kind "index_collision", each with its fix. The code and the labels are model-written."""

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import fault
from torch import nn

BF16 = torch.bfloat16
FP16 = torch.float16
FP32 = torch.float32


@fault("index_collision", "_to_copy")
def token_ids_through_a_pipeline_buffer(fixed):
    table, ids = nn.Embedding(2048, 8), torch.arange(1000, 1064)
    return lambda: table(ids.to(torch.int32 if fixed else BF16).long())


@fault("index_collision", "arange")
def diagonal_mask_from_float_positions(fixed):
    def run():
        i = torch.arange(400, dtype=torch.int64 if fixed else BF16)
        return (i[:, None] == i).sum(1)

    return run


@fault("index_collision", "add")
def edge_keys_in_fp32(fixed):
    row, col = torch.arange(9000, 9008).repeat_interleave(16), torch.arange(16).repeat(8)

    def run():
        keys = row * 10000 + col if fixed else row.float() * 10000 + col.float()
        return keys.unique().numel()

    return run


@fault("index_collision", "cumsum")
def expert_slots_from_a_running_count(fixed):
    routed, tokens = torch.ones(600).bfloat16(), torch.randn(600, 4)

    def run():
        slots = (routed.long() if fixed else routed).cumsum(0).long() - 1
        return torch.zeros(640, 4).index_add(0, slots, tokens)

    return run


@fault("index_collision", "_to_copy")
def document_ids_in_the_mask_dtype(fixed):
    documents, v = torch.arange(4100, 4116).repeat_interleave(3), torch.randn(48, 8).half()

    def run():
        ids = documents if fixed else documents.to(v.dtype)
        return F.scaled_dot_product_attention(v[None], v[None], v[None], ids[:, None] == ids)

    return run


@fault("index_collision", "linspace")
def frame_sampling_with_half_indices(fixed):
    frames = torch.randn(1024, 4).bfloat16()
    return lambda: frames[torch.linspace(700, 763, 64, dtype=FP32 if fixed else frames.dtype).round().long()]


@fault("index_collision", "_to_copy")
def event_order_from_unix_seconds(fixed):
    times = 1_700_000_000 + torch.randperm(64) * 5
    return lambda: (times.double() if fixed else times.float()).argsort(stable=True)


@fault("index_collision", "add")
def class_and_instance_packed_in_one_label(fixed):
    classes, instances = torch.randint(5, 30, (256,)).half(), torch.randint(8, (256,)).half()

    def run():
        c, i = (classes.long(), instances.long()) if fixed else (classes, instances)
        return len(set((c * 1024 + i).tolist()))

    return run


@fault("index_collision", "_to_copy")
def scheduler_step_found_by_equality(fixed):
    timesteps = torch.arange(999, 899, -1)

    def run():
        schedule = timesteps.to(FP32 if fixed else BF16)
        return [int((schedule == t).nonzero()[0]) for t in schedule[:12]]

    return run


@fault("index_collision", "_to_copy", "copy")
def top_k_indices_packed_with_their_scores(fixed):
    logits = torch.randn(4, 12000).half()

    def run():
        values, ids = logits.topk(16)
        packet = torch.empty(2, 4, 16, dtype=FP32 if fixed else FP16)
        packet[0], packet[1] = values, ids
        return logits.gather(1, packet[1].long())

    return run


@fault("index_collision", "add")
def cache_positions_from_a_half_offset(fixed):
    offset, keys = torch.tensor(2560.0, dtype=FP32 if fixed else FP16), torch.randn(32, 4)

    def run():
        positions = offset + torch.arange(32)
        return torch.zeros(64, 4).index_copy_(0, positions.long() % 64, keys)

    return run


@fault("index_collision", "_to_copy", "cat")
def user_ids_concatenated_with_features(fixed):
    users, features = 90_000_000 + torch.arange(32), torch.randn(32, 3)

    def run():
        rows = torch.cat([users[:, None], features.double() if fixed else features], 1)
        return (rows[:, None, 0] == rows[:, 0]).sum().item()

    return run
