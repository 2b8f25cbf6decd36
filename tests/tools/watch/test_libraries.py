"""`lab.watch` with the Hugging Face Trainer, peft, torchao and Transformer Engine, and on two ranks."""

from pathlib import Path

import pytest
import torch
from harness.processes import require_sources, run_pytest, torchrun
from tools.watch.twin_trainings import (
    adam,
    first_amaxes,
    language_model,
    on_rows,
    on_tokens,
    tokens,
    true_amaxes,
    watched_twin,
)
from torch import nn

import precision_lab as lab

OWN_PROCESS = Path(__file__).parent / "own_process"


def with_lora():
    import peft

    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(language_model(), settings)


def test_lora():
    w = watched_twin(with_lora, on_tokens)
    expected = true_amaxes(with_lora(), lambda model: on_tokens(model, adam(model), 0))
    assert expected == first_amaxes(w) and not w.log.unseen
    assert {"base_layer", "lora_A", "lora_B"} <= {part for layer, _ in expected for part in layer.split(".")}


def fit(folder, make=language_model, callbacks=(), resume=None, change=lambda trainer: None, **settings):
    import transformers

    data = [{name: x[0] for name, x in tokens(number).items()} for number in range(16)]
    settings = {"max_steps": 4, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2} | settings
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        **settings,
    )
    trainer = transformers.Trainer(
        model := make(), arguments, train_dataset=data, eval_dataset=data[:4], callbacks=list(callbacks)
    )
    change(trainer)
    trainer.train(resume)
    return list(model.parameters())


@pytest.mark.slow
def test_the_trainer(tmp_path):
    def watching(name):
        return lab.WatchCallback(["fp8"], every=3, log=tmp_path / name)

    expected = fit(tmp_path / "plain", gradient_checkpointing=True)
    whole = watching("whole.jsonl")
    got = fit(tmp_path, callbacks=[whole], gradient_checkpointing=True)
    w, table = whole.watch, whole.watch.table()
    assert all(map(torch.equal, got, expected)) and (w.step, w.evaluations, w.stopped) == (4, 2, "")
    assert table.groupby("step").size().to_dict() == {0: 45, 3: 45} and not w.log.notes
    assert set(table.query("layer.str.endswith('q_proj') and tensor != 'weight'")["count"]) == {4 * 16 * 32}

    before = w.log.amaxes()
    again = watching("whole.jsonl")
    got = fit(tmp_path, callbacks=[again], resume=str(tmp_path / "checkpoint-2"), gradient_checkpointing=True)
    assert all(map(torch.equal, got, expected)) and again.watch.log.amaxes().equals(before)
    overshoots = again.watch.table().query("step == 3").groupby("start").overshoot.agg(list)
    assert overshoots[0] == overshoots[1]


@pytest.mark.slow
def test_the_trainer_counts_a_step_that_its_optimiser_skips(tmp_path):
    def skipping_the_second(trainer):
        trainer.create_optimizer_and_scheduler(4)
        step = trainer.optimizer.step
        trainer.optimizer.step = lambda *given: trainer.state.global_step == 1 or step(*given)

    callback = lab.WatchCallback(["fp8"], every=1)
    fit(tmp_path, callbacks=[callback], change=skipping_the_second, save_strategy="no")
    assert callback.watch.table().groupby("step").size().to_dict() == dict.fromkeys(range(4), 45)


def test_a_misspelt_setting_of_the_callback_is_refused_at_once():
    with pytest.raises(TypeError, match="evry"):
        lab.WatchCallback(evry=10)


def as_float8(model):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    return convert_to_float8_training(model, config=Float8LinearConfig(emulate=True))


def as_mxfp8_module(model):
    from torchao.prototype.moe_training.mxfp8_linear import KernelPreference, MXFP8Linear

    layer = MXFP8Linear(32, 32, kernel_preference=KernelPreference.EMULATED)
    layer.weight, layer.bias = model[0].weight, model[0].bias
    return nn.Sequential(layer)


def with_mxfp8_weights(model):
    from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig, MXFP8TrainingRecipe
    from torchao.quantization import quantize_

    quantize_(model, MXFP8TrainingOpConfig.from_recipe(MXFP8TrainingRecipe.MXFP8_EMULATED_RCEIL))
    return model


@pytest.mark.parametrize("convert", [as_float8, as_mxfp8_module, with_mxfp8_weights])
def test_torchao(convert):
    def plain():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(32, 32)).bfloat16()

    w = watched_twin(lambda: convert(plain()), on_rows)
    expected = true_amaxes(plain(), lambda model: on_rows(model, adam(model), 0))
    assert expected == first_amaxes(w, 2**-4) and not w.log.unseen and not w.log.notes  # dy follows from FP8
    assert w.table().rel_error.min() > 0.01  # the tensors have not been cast already
    assert w.log.scalars().bf16_updates_lost.notna().all()


@pytest.mark.slow
def test_transformer_engine():
    require_sources("te")
    run_pytest(OWN_PROCESS / "test_te_modules.py")


@pytest.mark.slow
def test_two_ranks(tmp_path):
    torchrun(OWN_PROCESS / "watch_on_two_ranks.py", tmp_path)
