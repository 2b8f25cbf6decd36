"""Precision faults and healthy programs around LLMs. The code and the labels are model-written."""

import copy

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import fault, healthy
from torch import nn

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
E4M3 = torch.float8_e4m3fn


def _weight(rows, columns, dtype=FP32, gain=1.0):
    return (torch.randn(rows, columns) * gain / columns**0.5).to(dtype)


def _pick(values, ids):
    return values.gather(-1, ids[..., None]).squeeze(-1)


def _leaf(tensor):
    return tensor.detach().clone().requires_grad_()


class _Block(nn.Module):
    """A pre-norm decoder block with two heads and a SwiGLU."""

    def __init__(self, width=32):
        super().__init__()
        self.first, self.second = nn.RMSNorm(width, eps=1e-5), nn.RMSNorm(width, eps=1e-5)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        gate, value = self.up(self.second(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


def _language_model(vocabulary=96):
    return nn.Sequential(
        nn.Embedding(vocabulary, 32), _Block(), _Block(), nn.RMSNorm(32, eps=1e-5), nn.Linear(32, vocabulary)
    )


@fault("overflow", "exp")
def capped_kl_penalty_gradient(fixed):
    """An fp32 KL term is capped after its exp, so backward gives 0 * inf (OpenRLHF/OpenRLHF#1335)."""
    hidden, head = torch.randn(48, 16), _weight(64, 16)
    hidden[7] *= 30
    tokens, advantages = torch.randint(64, (48,)), torch.randn(48)
    tokens[7] = (hidden[7] @ head.T).argmin()
    reference = -4 + 0.5 * torch.randn(48)

    def run():
        weight = _leaf(head)
        log_probs = _pick(F.linear(hidden, weight).log_softmax(-1), tokens)
        gap = reference - log_probs
        if fixed:
            gap = gap.clamp(max=10)
        kl = (gap.exp() - 1 - gap).clamp(-10, 10)  # culprit
        (0.05 * kl - advantages * log_probs).mean().backward()
        return weight.grad

    return run


@fault("overflow", "mul")
def vision_pooler_scaling(fixed):
    """Pooled fp16 features overflow just before they are standardised (huggingface/transformers#46277)."""

    class Pooler(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", 2000 * torch.randn(256))
            self.register_buffer("gain", torch.full((256,), 1e-4))
            self.project = nn.Linear(256, 32, bias=False)

        def forward(self, patches):
            pooled = patches.unflatten(0, (-1, 4)).mean(1)
            if fixed:
                pooled = pooled.float()
            pooled = pooled * pooled.shape[-1] ** 0.5  # culprit
            return self.project(((pooled - self.centre) * self.gain).to(patches.dtype))

    model, patches = Pooler().half(), 600 * torch.randn(64, 256)
    patches[8:20, 17] += 5500
    patches = patches.half()

    def run():
        with torch.no_grad():
            return model(patches)

    return run


@fault("overflow", "sub")
def int8_zero_point_subtraction(fixed):
    """A negative zero point is subtracted while the codes are still int8 (pytorch/executorch#20655)."""
    x, weight = F.gelu(torch.randn(32, 96)), _weight(24, 96)
    step = ((x.max() - x.min()) / 255).item()
    zero = -128 - round(x.min().item() / step)
    codes = ((x / step).round() + zero).clamp(-128, 127).to(torch.int8)
    weight_step = weight.abs().amax(1) / 127
    weight_codes = (weight / weight_step[:, None]).round().to(torch.int8)

    def run():
        source = codes.to(torch.int32) if fixed else codes
        centred = source - zero  # culprit
        total = centred.to(torch.int32) @ weight_codes.to(torch.int32).T
        return total.float() * (step * weight_step)

    return run


@fault("overflow", "mul")
def paged_cache_byte_offset(fixed):
    """Cache pages past 2 GiB get a wrapped int32 offset and read as zeros (vllm-project/vllm#52109)."""
    stride = 1_002_240
    resident = torch.randperm(2600)[:48].sort().values
    addresses, pages = resident * stride, torch.randn(48, 8, 16).to(BF16)
    table = resident[torch.randperm(48)].view(4, 12).to(torch.int32)
    queries = torch.randn(4, 16).to(BF16)

    def run():
        blocks = table.long() if fixed else table
        offsets = (blocks * stride).long()  # culprit
        slots = torch.searchsorted(addresses, offsets).clamp(max=47)
        keys = torch.where((addresses[slots] == offsets)[..., None, None], pages[slots], 0)
        return torch.einsum("bd,bptd->bpt", queries.float(), keys.float()).relu().flatten(1)

    return run


@fault("overflow", "pow")
def sharded_gradient_clipping(fixed):
    """Shard norms are squared in fp16, so clipping zeroes all gradients (facebookresearch/fairscale#263)."""
    model = nn.Sequential(nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 8)).half()
    x, y = torch.randn(128, 24).half(), (2 + torch.randn(128, 8)).half()

    def run():
        grads = torch.autograd.grad(F.mse_loss(model(x), y, reduction="sum"), list(model.parameters()))
        shards = [torch.cat([g.flatten() for g in part]) for part in (grads[:2], grads[2:])]
        norms = torch.stack([(shard.float() if fixed else shard).norm() for shard in shards])
        total = (norms**2).sum().sqrt()  # culprit
        return torch.cat(shards) * (1 / (total + 1e-6)).clamp(max=1)

    return run


@fault("underflow", "pow")
def private_gradient_escapes_clipping(fixed):
    """Squares of fp16 gradients flush, so DP clipping is too weak (google-deepmind/jax_privacy#309)."""
    inputs = (0.1 * torch.randn(16, 64)).half()
    output_grads = (torch.randn(16, 32) * torch.logspace(-3.4, -2, 16)[:, None]).half()

    def run():
        each = torch.einsum("bo,bi->boi", output_grads, inputs).flatten(1)
        squares = (each.float() if fixed else each).pow(2)  # culprit
        norms = squares.sum(1, dtype=FP32).sqrt()
        return (each * (1e-3 / norms).clamp(max=1)[:, None]).sum(0)

    return run


@fault("underflow", "div", also=("bad_scale",))
def dead_expert_group_scale(fixed):
    """The fp16 int4 scale of a nearly dead group rounds to zero, and 0 / 0 follows (intel/auto-round#207)."""
    weight, x = 0.02 * torch.randn(32, 128), torch.randn(8, 128).half()
    weight[5, 32:64] *= 3e-6
    weight = weight.half()

    def run():
        groups = weight.unflatten(-1, (-1, 32))
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        scale = (high - low) / 15  # culprit
        if fixed:
            scale = scale.clamp(min=1e-5)
        zero = (-low / scale).round()
        codes = ((groups / scale).round() + zero).clamp(0, 15)
        return F.linear(x, ((codes - zero) * scale).flatten(1))

    return run


@fault("underflow", "_to_copy", also=("rounded_then_widened", "narrowed_input"))
def gates_narrowed_before_renormalising(fixed):
    """Gates of experts chosen by a bias flush in fp16 before renormalising (kyegomez/OpenMythos#41)."""
    x, router = torch.randn(96, 16), _weight(8, 16, gain=8)
    bias = torch.tensor([1.5, 1.5, 1.5, 0, 0, 0, 0, 0])
    expert_outputs = torch.randn(96, 8, 16).half()

    def run():
        probs = F.linear(x, router).softmax(-1)
        chosen = (probs.double() + bias).topk(2).indices
        if not fixed:
            probs = probs.to(FP16)  # culprit
        gates = probs.gather(-1, chosen)
        gates = (gates / gates.sum(-1, keepdim=True)).nan_to_num(0).to(FP16)
        return (expert_outputs.take_along_dim(chosen[..., None], 1) * gates[..., None]).sum(1)

    return run


@fault("underflow", "prod")
def best_of_n_posterior(fixed):
    """Products of fp32 token probabilities reach the last subnormals and skew a vote (no report)."""
    probs = (-2 + 0.15 * torch.randn(6, 8, 50)).exp()
    answers = F.one_hot(torch.randint(3, (6, 8)), 3).float()

    def run():
        if fixed:
            weights = probs.log().sum(-1).softmax(-1)
        else:
            likelihood = probs.prod(-1)  # culprit
            weights = likelihood / likelihood.sum(-1, keepdim=True)
        return torch.einsum("qn,qna->qa", weights, answers)

    return run


@fault("absorbed_update", "mul_", "addcdiv_")
def weight_decay_never_applied(fixed):
    """AdamW's decay rounds away on bf16 weights; fixed here with fp32 ones (Nerogar/OneTrainer#996)."""
    table = (0.05 * torch.randn(256, 16)).to(BF16)
    tokens, targets = torch.randint(4, (60, 8)), 0.05 * torch.randn(4, 16)

    def run():
        weight = _leaf(table.float() if fixed else table)
        optimiser = torch.optim.AdamW([weight], lr=5e-3, weight_decay=0.2)
        for batch in tokens:
            optimiser.zero_grad()
            F.mse_loss(F.embedding(batch, weight).float(), targets[batch]).backward()
            optimiser.step()  # culprit
        return weight.detach()

    return run


@fault("absorbed_update", "embedding_dense_backward")
def frequent_token_gradient(fixed):
    """A frequent token's embedding gradient is summed row by row in bf16 (tenstorrent/tt-metal#53386)."""
    table, head = torch.randn(35, 16).to(BF16), _weight(35, 16, BF16)
    tokens = torch.multinomial(1 / torch.arange(1.0, 36), 2048, replacement=True)
    labels = torch.where(torch.rand(2048) < 0.8, (tokens + 1) % 35, torch.randint(35, (2048,)))

    def run():
        weight = _leaf(table)
        hidden = F.embedding(tokens, weight.float() if fixed else weight).to(BF16)  # culprit
        F.cross_entropy(F.linear(hidden, head).float(), labels).backward()
        return weight.grad

    return run


@fault("absorbed_update", "add", also=("rounded_then_widened",))
def adapter_lost_in_merge(fixed):
    """Part of a small LoRA delta is lost when merged into bf16, but not into fp16 (OpenBMB/MiniCPM-V#502)."""
    base, x = _weight(48, 64, BF16), torch.randn(16, 64)
    down, up = _weight(4, 64), 6e-3 * torch.randn(48, 4)

    def run():
        dtype = FP16 if fixed else BF16
        merged = base.to(dtype) + (2 * up @ down).to(dtype)  # culprit
        return F.linear(x, merged.float()) - F.linear(x, base.float())

    return run


@fault("absorbed_update", "add_")
def lifetime_loss_meter(fixed):
    """Late in a run, an fp32 running loss total rounds each step's loss to a multiple of 1/2 (no report)."""
    logits, labels = 0.3 * torch.randn(80, 32, 20), torch.randint(20, (80, 32))
    restored = torch.tensor(5_200_000.0)

    def run():
        total = restored.double() if fixed else restored.clone()
        marks = [total.clone()]
        for step in range(80):
            total += F.cross_entropy(logits[step], labels[step])  # culprit
            if step % 20 == 19:
                marks.append(total.clone())
        return torch.stack(marks).diff() / 20

    return run


@fault("cancellation", "sub", "exp")
def early_training_kl(fixed):
    """exp(d) - d - 1 loses the fp32 KL of a policy that has barely moved (unslothai/unsloth-zoo#1240)."""
    policy = -2 * torch.rand(16, 24)
    reference = policy + 1.2e-3 * torch.randn(16, 24)
    mask = (torch.arange(24) < torch.randint(8, 25, (16, 1))).float()

    def run():
        gap = reference - policy
        kl = gap.expm1() - gap if fixed else gap.exp() - gap - 1  # culprit
        return (kl * mask).sum(1) / mask.sum(1)

    return run


@fault("cancellation", "sub", "mean", also=("rounded_then_widened",))
def group_baseline_from_reward_model(fixed):
    """The mean of a group of close bf16 rewards is rounded, then subtracted (OpenRLHF/OpenRLHF#1334)."""
    rewards = (3 + torch.rand(12, 1) + 0.05 * torch.randn(12, 4)).to(BF16)
    logits, actions = torch.randn(12, 4, 10), torch.randint(10, (12, 4))

    def run():
        scores = rewards.float() if fixed else rewards
        baseline = scores.mean(-1, keepdim=True)  # culprit
        advantages = (scores - baseline) / (scores.std(-1, keepdim=True) + 1e-9)  # culprit
        policy = _leaf(logits)
        (-advantages * _pick(policy.log_softmax(-1), actions)).mean().backward()
        return policy.grad

    return run


@fault("cancellation", "sub", "logsumexp")
def selected_logit_minus_normaliser(fixed):
    """A token's log-probability is a bf16 logit minus a bf16 logsumexp (meta-pytorch/torchforge#237)."""
    logits = (12 + 4 * torch.randn(4, 24, 300)).to(BF16)
    tokens = logits.argmax(-1)

    def run():
        if fixed:
            return torch.stack(
                [_pick(row.log_softmax(-1), ids) for row, ids in zip(logits, tokens, strict=True)]
            )
        normaliser = torch.stack([row.logsumexp(-1) for row in logits])  # culprit
        return _pick(logits, tokens) - normaliser  # culprit

    return run


@fault("cancellation", "sub", "cumsum", also=("absorbed_update",))
def state_space_segment_sums(fixed):
    """A scan takes decays as differences of fp32 prefix sums that a hard reset has made huge (no report)."""
    log_decay = -0.2 * torch.rand(2, 64)
    log_decay[:, 3] = -1e5
    b, c, x = torch.randn(2, 64, 8), torch.randn(2, 64, 8), torch.randn(2, 64, 4)

    def run():
        causal = torch.ones(64, 64, dtype=torch.bool).tril()
        if fixed:
            segments = log_decay[..., None].expand(-1, -1, 64).masked_fill(~causal.tril(-1), 0).cumsum(1)
        else:
            prefix = log_decay.cumsum(-1)  # culprit
            segments = prefix[:, :, None] - prefix[:, None]  # culprit
        return (c @ b.mT * segments.masked_fill(~causal, -torch.inf).exp()) @ x

    return run


@fault("rounded_then_widened", "_log_softmax")
def constrained_decoding_tail(fixed):
    """A grammar renormalises tail log-probabilities that were stored in bf16 (genlm/genlm-backend#66)."""
    logits = 1.5 * torch.randn(16, 400)
    logits[:, 0] = 22
    logits, allowed = logits.to(BF16), torch.randperm(399)[:12] + 1

    def run():
        log_probs = (logits.float() if fixed else logits).log_softmax(-1)  # culprit
        return log_probs.float()[:, allowed].softmax(-1)

    return run


@fault("rounded_then_widened", "mm")
def streaming_loss_normaliser(fixed):
    """A fused loss saves a logsumexp of bf16 logits for an fp32 backward (marin-community/marin#8217)."""

    class StreamingLoss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, head, labels):
            parts = []
            for block in head.chunk(4):
                logits = hidden.float() @ block.float().T if fixed else hidden @ block.T  # culprit
                parts.append(logits.float().logsumexp(-1))
            normaliser = torch.stack(parts).logsumexp(0)
            ctx.save_for_backward(hidden, head, labels, normaliser)
            return (normaliser - (hidden.float() * head[labels].float()).sum(-1)).mean()

        @staticmethod
        def backward(ctx, grad):
            hidden, head, labels, normaliser = ctx.saved_tensors
            total = -head[labels].float()
            for block in head.float().chunk(4):
                total = total + (hidden.float() @ block.T - normaliser[:, None]).exp() @ block
            return (total * grad / len(labels)).to(hidden.dtype), None, None

    states, head = torch.randn(48, 32).to(BF16), _weight(512, 32, BF16, gain=14)
    labels = torch.randint(512, (48,))

    def run():
        hidden = _leaf(states)
        StreamingLoss.apply(hidden, head, labels).backward()
        return hidden.grad

    return run


@fault("rounded_then_widened", "sum", also=("cancellation",))
def preference_sequence_log_probs(fixed):
    """DPO sums token log-probabilities into bf16 and only then widens them (no report)."""
    before = -3 * torch.rand(2, 16, 400)
    token_log_probs = (before + 0.1 * torch.randn(2, 16, 400) * before).to(BF16)
    reference = before.sum(-1)

    def run():
        policy = (token_log_probs.float() if fixed else token_log_probs).sum(-1)  # culprit
        chosen, rejected = policy.float() - reference
        return -F.logsigmoid(0.1 * (chosen - rejected))

    return run


@fault("narrowed_input", "_to_copy", also=("index_collision",))
def router_correction_bias_cast(fixed):
    """An fp32 routing bias near 7 keeps about eight values in bf16 (sgl-project/sglang#37133)."""

    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.score = nn.Linear(32, 64, bias=False)
            self.register_buffer("correction", 6.82 + 0.24 * torch.rand(64))

        def forward(self, x):
            correction = self.correction if fixed else self.correction.to(x.dtype)  # culprit
            scores = self.score(x.float()).sigmoid()
            chosen = (scores + correction).topk(4).indices
            gates = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
            return gates / gates.sum(1, keepdim=True)

    gate, x, experts = Gate(), torch.randn(64, 32).to(BF16), torch.randn(64, 16)

    def run():
        with torch.no_grad():
            return gate(x) @ experts

    return run


@fault("narrowed_input", "_to_copy")
def adam_betas_in_parameter_dtype(fixed):
    """Adam's betas are sent as bf16, unlike its bias corrections (after tenstorrent/tt-metal#55935)."""
    grads, betas = 0.3 + torch.randn(30, 128), torch.tensor([0.9, 0.995])

    def run():
        first, second = betas if fixed else betas.to(BF16).float()  # culprit
        mean, square, moved = torch.zeros(128), torch.zeros(128), torch.zeros(128)
        for step, grad in enumerate(grads, 1):
            mean = first * mean + (1 - first) * grad
            square = second * square + (1 - second) * grad * grad
            moved -= 1e-3 * mean / (1 - 0.9**step) / ((square / (1 - 0.995**step)).sqrt() + 1e-8)
        return moved

    return run


@fault("narrowed_input", "_to_copy", also=("rounded_then_widened", "absorbed_update"))
def master_weights_after_resume(fixed):
    """load_state_dict casts fp32 master weights to the parameters' bf16 (pytorch/pytorch#43706)."""

    class MasterSGD(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 1e-4})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for param in group["params"]:
                    state = self.state[param]
                    state["master"] = state["master"].float() - group["lr"] * param.grad.float()
                    param.copy_(state["master"])

    base = _weight(16, 32, BF16).float()
    saved, grads = base + 2e-3 * torch.randn(16, 32), torch.randn(5, 16, 32).to(BF16)
    live = saved.to(BF16)

    def run():
        param = nn.Parameter(live.clone())
        optimiser = MasterSGD([param])
        if fixed:
            optimiser.state[param]["master"] = saved.clone()
        else:
            checkpoint = {"state": {0: {"master": saved}}, "param_groups": [{"lr": 1e-4, "params": [0]}]}
            optimiser.load_state_dict(checkpoint)  # culprit
        for grad in grads:
            param.grad = grad
            optimiser.step()
        return optimiser.state[param]["master"] - base

    return run


@fault("index_collision", "sigmoid", "sort", also=("rounded_then_widened",))
def reranker_scores_tie(fixed):
    """A bf16 sigmoid gives good documents the same score (huggingface/sentence-transformers#3893)."""
    logits = torch.stack([torch.linspace(-2, 9, 40)[torch.randperm(40)] for _ in range(12)]).to(BF16)
    relevance = (logits.float() - 5 + 0.5 * torch.randn(12, 40)).round().clamp(0, 4)

    def run():
        scores = (logits.float() if fixed else logits).sigmoid()  # culprit
        order = scores.argsort(dim=-1, descending=True, stable=True)[:, :10]  # culprit
        return ((2 ** relevance.gather(1, order) - 1) / torch.arange(2.0, 12).log2()).sum(1)

    return run


@fault("index_collision", "_to_copy", also=("narrowed_input",))
def hash_routing_table_synced_as_bf16(fixed):
    """Weight sync casts an integer table of expert ids to bf16 with the rest (ISEEKYAN/mbridge#159)."""
    checkpoint = {"route": torch.randint(380, (200, 2)), "experts": torch.randn(384, 16).to(BF16)}
    tokens, x = torch.randint(200, (64,)), torch.randn(64, 16).to(BF16)

    def run():
        synced = {}
        for name, tensor in checkpoint.items():
            keep = fixed and not tensor.is_floating_point()
            synced[name] = tensor if keep else tensor.to(BF16)  # culprit
        chosen = synced["route"].long()[tokens]
        return (synced["experts"][chosen] * x[:, None]).sum(1)

    return run


@fault("index_collision", "add", "mul", also=("absorbed_update",))
def bigram_keys_in_fp32(fixed):
    """A repetition metric packs bigrams into fp32 keys above 2**24, where neighbours merge (no report)."""
    tokens = 30_000 + torch.randint(60, (6, 200))

    def run():
        ids = tokens if fixed else tokens.float()
        keys = ids[:, :-1] * 32_768 + ids[:, 1:]  # culprit
        ordered = keys.sort(-1).values
        return (1 + (ordered[:, 1:] != ordered[:, :-1]).sum(-1)) / keys.shape[1]

    return run


@fault("bad_scale", "clamp", "round", "_to_copy")
def mxfp8_scale_rounded_to_nearest(fixed):
    """Half of the power-of-two block scales round down, so block maxima saturate (ml-explore/mlx#4353)."""
    weight, x = _weight(64, 128, BF16), torch.randn(16, 128)

    def run():
        blocks = weight.float().unflatten(-1, (-1, 32))
        exponent = (blocks.abs().amax(-1, keepdim=True) / 448).log2()
        scale = (exponent.ceil() if fixed else exponent.round()).exp2()  # culprit
        codes = (blocks / scale).clamp(-448, 448).to(E4M3)  # culprit
        return F.linear(x, (codes.float() * scale).flatten(1))

    return run


@fault("bad_scale", "_to_copy", also=("underflow",))
def unscaled_attention_weights_in_fp8(fixed):
    """Diffuse attention mass flushes in e4m3 but stays in the divisor (flashinfer-ai/flashinfer#5020)."""
    q, k, v = 0.6 * torch.randn(8, 16), torch.randn(2048, 16), 1 + torch.randn(2048, 16)
    q[:, 0], k[:, 0] = 4, 0
    k[0] = 0
    k[0, 0] = 7.5

    def run():
        scores = q @ k.T / 4
        weights = (scores - scores.amax(-1, keepdim=True)).exp() * (256 if fixed else 1)
        codes = weights.to(E4M3)  # culprit
        return codes.float() @ v / weights.sum(-1, keepdim=True)

    return run


@fault("bad_scale", "clamp", "_to_copy", also=("overflow",))
def kv_cache_identity_scale(fixed):
    """An FP8 cache keeps its default scale of 1 although values pass 448 (vllm-project/vllm#11906)."""
    keys, values = torch.randn(40, 16), 60 * torch.randn(40, 16)
    values[:, 3] += 640
    queries = torch.randn(8, 16)

    def run():
        scale = values[:32].abs().max() / 200 if fixed else 1.0
        cache, outputs = torch.zeros(40, 16, dtype=E4M3), []
        start = 0
        for end, query in enumerate(queries, 33):
            cache[start:end] = (values[start:end] / scale).clamp(-448, 448).to(E4M3)  # culprit
            outputs.append((keys[:end] @ query / 4).softmax(-1) @ cache[:end].float() * scale)
            start = end
        return torch.stack(outputs)

    return run


@fault("bad_scale", "round", "_to_copy", also=("underflow",))
def first_token_sets_int8_scale(fixed):
    """One int8 scale covers a massive first token, and the other tokens round to zero (no report)."""
    x, weight = torch.randn(24, 64), _weight(32, 64)
    x[0, 9] = 500

    def run():
        scale = (x.abs().amax(-1, keepdim=True) if fixed else x.abs().max()) / 127
        codes = (x / scale).round().to(torch.int8)  # culprit
        return F.rms_norm(F.linear(codes.float() * scale, weight), (32,), eps=1e-6)

    return run


@healthy
def bf16_decoder_log_probs():
    model, tokens = _language_model().to(BF16), torch.randint(96, (2, 24))

    def run():
        with torch.no_grad():
            return model(tokens).float().log_softmax(-1)

    return run


@healthy
def fp16_loss_scaled_training_steps():
    initial, tokens = _language_model(), torch.randint(96, (2, 4, 17))

    def run():
        model = copy.deepcopy(initial)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for batch in tokens:
            optimiser.zero_grad()
            with torch.autocast("cpu", dtype=FP16):
                logits = model(batch[:, :-1])
            (1024 * F.cross_entropy(logits.float().flatten(0, 1), batch[:, 1:].flatten())).backward()
            for param in model.parameters():
                param.grad /= 1024
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimiser.step()
        return torch.cat([param.detach().flatten() for param in model.parameters()])

    return run


@healthy
def clipped_policy_and_value_loss():
    logits, actions = torch.randn(64, 12), torch.randint(12, (64,))
    old = _pick((logits + 0.4 * torch.randn(64, 12)).log_softmax(-1), actions)
    returns, old_values, values = torch.randn(64), torch.randn(64), torch.randn(64)

    def run():
        policy, critic = _leaf(logits), _leaf(values)
        advantages = returns - old_values
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratio = (_pick(policy.log_softmax(-1), actions) - old).exp()
        surrogate = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.28) * advantages)
        clipped = old_values + (critic - old_values).clamp(-0.2, 0.2)
        value_loss = torch.maximum((critic - returns).square(), (clipped - returns).square())
        (0.5 * value_loss - surrogate).mean().backward()
        return torch.cat([policy.grad.flatten(), critic.grad])

    return run


@healthy
def prefix_cache_block_hashes():
    blocks = torch.randint(150_000, (12, 16), dtype=torch.int32)
    blocks[6:9] = blocks[:3]

    def run():
        digest = torch.full((12,), 216_613_626, dtype=torch.int32)
        for column in blocks.T:
            digest = (digest ^ column) * 16_777_619
        return (digest ^ (digest >> 15)) & 1023

    return run


@healthy
def blockwise_fp8_linear():
    x = (torch.randn(16, 256) * torch.logspace(-2, 2, 16)[:, None]).to(BF16)
    weight = _weight(48, 256, BF16)

    def through_fp8(tensor):
        blocks = tensor.float().unflatten(-1, (-1, 128))
        scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
        return ((blocks / scale).clamp(-448, 448).to(E4M3).float() * scale).flatten(-2)

    def run():
        return F.linear(through_fp8(x), through_fp8(weight)).to(BF16)

    return run


@healthy
def dynamic_int8_linear():
    x, weight = torch.randn(16, 128).half(), _weight(32, 128, FP16)
    x[12:] = 0

    def quantise(tensor):
        scale = tensor.float().abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
        return (tensor.float() / scale).round().clamp(-127, 127).to(torch.int8), scale

    def run():
        (a, a_scale), (b, b_scale) = quantise(x), quantise(weight)
        return ((a.to(torch.int32) @ b.to(torch.int32).T).float() * a_scale * b_scale.T).half()

    return run


@healthy
def top_two_experts_with_clamped_swiglu():
    x, router = torch.randn(48, 32).to(BF16), _weight(6, 32)
    ups = [_weight(64, 32, BF16, gain=4) for _ in range(6)]
    downs = [_weight(32, 32, BF16) for _ in range(6)]

    def run():
        best, chosen = F.linear(x.float(), router).topk(2)
        gates, total = best.softmax(-1), torch.zeros(48, 32)
        for expert, (up, down) in enumerate(zip(ups, downs, strict=True)):
            rows, slots = torch.where(chosen == expert)
            gate, value = F.linear(x[rows], up).chunk(2, -1)
            hidden = F.silu(gate.clamp(max=7)) * (value.clamp(-7, 7) + 1)
            total.index_add_(0, rows, F.linear(hidden, down) * gates[rows, slots, None])
        return total.to(BF16)

    return run


@healthy
def compensated_bf16_sgd():
    start, grads = (1 + 0.1 * torch.randn(128)).to(BF16), (1 + torch.randn(100, 128)).to(BF16)

    def run():
        weight, carry = start.clone(), torch.zeros_like(start)
        for grad in grads:
            carry.add_(grad, alpha=-1e-3)
            previous = weight.clone()
            weight.add_(carry)
            carry.add_(previous - weight)
        return weight

    return run


@healthy
def split_kv_decoding_with_a_sink():
    q, k, v = torch.randn(8, 32).half(), torch.randn(256, 32).half(), torch.randn(256, 32).half()
    k[0] *= 40

    def run():
        peak, mass, total = torch.full((8, 1), -torch.inf), torch.zeros(8, 1), torch.zeros(8, 32)
        for keys, values in zip(k.chunk(8), v.chunk(8), strict=True):
            scores = q.float() @ keys.float().T / 32**0.5
            new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
            shrink, weights = (peak - new_peak).exp(), (scores - new_peak).exp()
            mass = mass * shrink + weights.sum(-1, keepdim=True)
            total = total * shrink + weights.half().float() @ values.float()
            peak = new_peak
        return (total / mass).half()

    return run


@healthy
def preconditioner_inverse_root():
    grad = torch.randn(12, 96)

    def run():
        statistics, eye = grad @ grad.T / 96, torch.eye(12)
        size = statistics.norm()
        root, inverse = statistics / size, eye
        for _ in range(14):
            residual = eye - inverse @ root
            root, inverse = root + 0.5 * root @ residual, inverse + 0.5 * residual @ inverse
        return inverse @ grad / size.sqrt()

    return run
