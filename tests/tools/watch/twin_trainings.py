"""The same training with and without a watch, and an account of its tensors that owes nothing to one."""

import warnings
from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import precision_lab as lab


def language_model(family="llama", **settings):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}
    sizes |= {} if family == "gpt2" else {"intermediate_size": 64, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | settings, bos_token_id=0, eos_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config)


def tokens(step):
    ids = torch.randint(64, (2, 16), generator=torch.Generator().manual_seed(step))
    return {"input_ids": ids, "labels": ids}


def rows(step, count=32):
    return torch.randn(count, 32, generator=torch.Generator().manual_seed(step))


def on_tokens(model, optimizer, step):
    model(**tokens(step)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def on_rows(model, optimizer, step):
    model(rows(step).to(next(model.parameters()).dtype)).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def adam(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])


def values(x):
    x = x.full_tensor() if hasattr(x, "full_tensor") else x
    return getattr(x, "_data", x).detach().clone()


def watched_twin(make, step, optimize=adam, steps=3, recipes=("fp8",), **settings):
    """The watch of a training, once its weights are found equal to those of the same training without one."""
    results = []
    for is_watched in False, True:
        torch.manual_seed(0)
        torch.compiler.reset()
        optimizer = optimize(model := make())
        watching = lab.watch(model, recipes, optimizer, **{"every": 2} | settings) if is_watched else None
        with warnings.catch_warnings(), watching or nullcontext():
            warnings.simplefilter("error", lab.Notice)
            for number in range(steps):
                step(model, optimizer, number)
        results.append([*map(values, model.parameters()), *model.buffers(), torch.get_rng_state()])
    assert not watching.stopped, watching.stopped
    assert all(map(torch.equal, *results))
    return watching


def true_amaxes(model, run):
    """By layer and tensor, for the plain linear modules that `run(model)` calls."""
    found = defaultdict(float)

    def record(layer, tensor, x):
        found[layer, tensor] = max(found[layer, tensor], float(x.detach().abs().max()))

    def hook(layer, module, args, y):
        record(layer, "x", args[0])
        record(layer, "weight", module.weight)
        if y.requires_grad:
            y.register_hook(lambda dy: record(layer, "dy", dy))

    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
            module.register_forward_hook(lambda *given, name=name: hook(name, *given))
    run(model)
    return dict(found)


def first_amaxes(watch, tolerance=1e-6):
    table = watch.table().query("step == 0 and recipe == 'fp8'")
    return pytest.approx({(row.layer, row.tensor): row.amax for row in table.itertuples()}, tolerance)
