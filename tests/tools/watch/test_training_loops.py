"""`lab.watch` on other people's models, and in the many ways that a training can be written."""

from contextlib import suppress
from functools import partial

import pytest
import torch
from builders import moe
from conftest import torchscript
from tools.watch.twin_trainings import (
    adam,
    first_amaxes,
    language_model,
    on_rows,
    on_tokens,
    rows,
    true_amaxes,
    watched_twin,
)
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import precision_lab as lab


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))


def amaxes_of_first_step(make, step):
    torch.manual_seed(0)
    return true_amaxes(make(), lambda model: step(model, adam(model), 0))


def frozen_base():
    model = language_model()
    model.model.requires_grad_(False)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        partial(language_model, tie_word_embeddings=True),
        partial(language_model, "gpt2"),
        lambda: language_model().bfloat16(),
        frozen_base,
    ],
)
def test_language_models(make):
    w = watched_twin(make, on_tokens)
    assert amaxes_of_first_step(make, on_tokens) == first_amaxes(w) and not w.log.unseen
    assert ("No finite dy reached 14 layers" in str(w)) == (make is frozen_base)
    assert set(w.table().query("layer == 'lm_head' and tensor == 'x'")["count"]) == {32 * 32}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_are_the_same_however_they_are_multiplied(family):
    def seen(experts):
        w = watched_twin(partial(moe.small, family, experts), on_tokens, steps=2)
        assert not w.log.unseen and not w.log.notes
        return w.log.amaxes().sort_index(axis=1)

    eager, grouped = seen("eager"), seen("grouped_mm")
    assert ("model.layers.1.mlp.experts.down_proj.3", "dy") in eager and eager.columns.equals(grouped.columns)
    assert grouped.to_numpy() == pytest.approx(eager.to_numpy(), 1e-3, nan_ok=True)


class Router(nn.Linear):
    def forward(self, x):
        return super().forward(x * 3).sigmoid()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x * 64) @ (weight / 64).T

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return dy @ weight, dy.T @ x


class WithAKernel(nn.Linear):
    def forward(self, x):
        return Product.apply(x, self.weight) + self.bias


class Times(nn.Module):
    def forward(self, x):
        return x * 3


def test_a_subclass_is_measured_at_its_product():
    w = watched_twin(
        lambda: nn.Sequential(nn.Identity(), Router(32, 32), nn.Tanh(), WithAKernel(32, 32)), on_rows
    )

    def plain():
        after = nn.Sequential(nn.Sigmoid(), nn.Tanh())
        return nn.Sequential(Times(), nn.Linear(32, 32), after, nn.Linear(32, 32))

    assert amaxes_of_first_step(plain, on_rows) == first_amaxes(w) and w.log.amaxes().notna().all(axis=None)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)


def test_subclasses_in_a_reentrant_checkpoint():
    def seen(kind):
        return watched_twin(lambda: kind(Router(32, 32), WithAKernel(32, 32)), on_rows).log.amaxes()

    assert seen(Checkpointed).equals(seen(nn.Sequential))


def test_a_reentrant_checkpoint_under_emulate():
    def step(model, optimizer, number):
        with lab.emulate(model, "mxfp8"):
            on_rows(model, optimizer, number)

    assert watched_twin(lambda: Checkpointed(*mlp()), step).table().equals(watched_twin(mlp, step).table())


def test_a_shared_weight_and_a_users_hook():
    def make(has_hook=True):
        model = mlp()
        model[2].weight = model[0].weight
        if has_hook:
            model[0].register_forward_hook(lambda _, args, y: y * 3)
        else:
            model[1] = nn.Sequential(Times(), nn.GELU())
        return model

    w = watched_twin(make, on_rows)
    assert amaxes_of_first_step(partial(make, False), on_rows) == first_amaxes(w)
    assert set(w.table()["count"]) == {32 * 32}


def test_a_frozen_weight_that_is_not_seen_is_named():
    def make():
        return nn.Sequential(nn.Conv1d(32, 32, 1).requires_grad_(False), nn.Linear(32, 32))

    assert watched_twin(make, on_rows).log.unseen == ["0"]


def test_what_runs_under_vmap_or_torchscript_is_named():
    class Mapped(nn.Sequential):
        def forward(self, x):
            return self[2](torch.vmap(self[0])(x))

    assert watched_twin(lambda: Mapped(*mlp()), on_rows).log.unseen == ["0"]
    assert watched_twin(lambda: torchscript("script")(mlp()), on_rows).log.unseen == ["0", "2"]


def test_parts_that_are_called_directly_and_no_optimiser():
    model = mlp()
    with lab.watch(model, ["fp8"], every=1) as w:
        for step in range(3):
            model[2](model[0](rows(step))).sum().backward()
    assert w.table().groupby("step").size().tolist() == [6, 6, 6]


def test_selective_checkpointing():
    def step(model, optimizer, number):
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        checkpoint(model, rows(number), use_reentrant=False, context_fn=contexts).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    assert watched_twin(mlp, step).table().equals(watched_twin(mlp, on_rows).table())


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_a_loss_scaler_skips(fused):
    def optimize(model):
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        optimizer.scaler = torch.amp.GradScaler("cpu", 2.0**29)
        return optimizer

    def step(model, optimizer, number):
        with torch.autocast("cpu", torch.float16):
            loss = model(rows(number)).float().square().mean()
        optimizer.scaler.scale(loss).backward()
        optimizer.scaler.step(optimizer)
        optimizer.scaler.update()
        optimizer.zero_grad()

    w = watched_twin(mlp, step, optimize, 16, every=1)
    updated = w.log.scalars().dropna(subset="bf16_updates_lost")
    assert 0 < len(updated) < 16 and w.step == (16 if fused else len(updated)) and w.verdict.unsafe.empty
    assert updated.bf16_gradient_sum_error.between(1e-4, 2**-8).all() and updated.fp16_headroom.min() >= 1


class Heir(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def test_several_optimisers_and_one_that_calls_its_parent():
    def step(model, optimizers, number):
        model(rows(number)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    w = watched_twin(mlp, step, lambda m: [torch.optim.SGD(m[0].parameters()), Heir(m[2].parameters())])
    assert w.step == 3 and w.table().groupby("step").size().to_dict() == {0: 6, 2: 6}


@pytest.mark.parametrize("kind", [partial(torch.optim.LBFGS, max_iter=3), torch.optim.AdamW])
def test_a_closure(kind):
    def step(model, optimizer, number):
        def closure():
            optimizer.zero_grad()
            (loss := model(rows(number)).square().mean()).backward()
            return loss

        optimizer.step(closure) if number else optimizer.step(closure=closure)
        optimizer.zero_grad()

    w = watched_twin(mlp, step, lambda model: kind(model.parameters()))
    scalars = w.log.scalars()
    assert w.step == 3 and scalars.bf16_updates_lost.notna().sum() == 2
    assert scalars.bf16_gradient_sum_error.max() < 2**-9  # one rounding, since each call starts a new sum


@pytest.mark.slow
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("is_caught_inside", [False, True])
def test_an_error_in_the_model_and_entering_again(error, is_caught_inside):
    def fail(*_):
        raise error

    model = mlp()
    optimizer = adam(model)
    w = lab.watch(model, ["fp8"], optimizer, 1)
    with suppress(error), w:
        on_rows(model, optimizer, 0)
        with suppress(error if is_caught_inside else ()), model[2].register_forward_pre_hook(fail):
            on_rows(model, optimizer, 1)
        on_rows(model, optimizer, 1)
    assert not torch.overrides._get_current_function_mode_stack() and torch.is_grad_enabled()
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    with w:
        for step in range(w.step, 4):
            on_rows(model, optimizer, step)
        with pytest.raises(RuntimeError, match="entered already"):
            w.__enter__()
    expected = watched_twin(mlp, on_rows, steps=4, every=1).log.amaxes()
    assert w.log.amaxes().equals(expected) and not w.stopped


@pytest.mark.parametrize("freezing", ["requires_grad", "no_grad"])
def test_a_frozen_encoder_keeps_its_fused_path_and_is_named_as_unseen(freezing):
    class Tuned(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(32, 32)
            self.tower = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2)
            self.tower.eval().requires_grad_(freezing == "no_grad")

        def forward(self, x):
            with torch.set_grad_enabled(freezing != "no_grad"):
                x = self.tower(x.view(2, -1, 32))
            return self.head(x)

    w = watched_twin(Tuned, on_rows)
    assert set(w.log.table().layer) == {"head"} and "not seen" in str(w) and "tower.layers.0" in str(w)
