"""Whatever way a model is run, its products are covered, listed or refused."""

import copy
import gc
import pickle
import sys
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from conftest import torchscript
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import precision_lab as lab


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))


def under(plan, model, x):
    with lab.emulate(model, plan):
        return model(x)


def test_two_runs_at_once():
    generator, critic, x = mlp(), nn.TransformerEncoderLayer(32, 2, 32, 0), torch.randn(4, 32)
    fake = under("mxfp4", generator, x)
    expected = under("mxfp8", critic, fake)
    for order in 1, -1:
        first, second = [lab.emulate(generator, "mxfp4"), lab.emulate(critic, "mxfp8")][::order]
        with first, second:
            assert torch.equal(generator(x), fake) and torch.equal(critic(generator(x)), expected)
        assert [run.table().layer.nunique() for run in (first, second)][::order] == [2, 6]


def test_compare_inside_another_models_run():
    def compared():
        return lab.compare(student, [x], ["mxfp4"], lambda y, _: y.square().mean()).summary

    teacher, student, x = mlp(), mlp(), torch.randn(4, 32)
    expected = compared()
    with lab.emulate(teacher, "nvfp4") as run:
        assert compared().equals(expected)
    assert run.table().empty and expected.output_error["mxfp4"] > 0


def test_a_model_that_is_called_inside_but_is_no_submodule_is_listed():
    model, hidden, x = mlp(), mlp(), torch.randn(4, 32)
    model[1].register_forward_hook(lambda *_: seen.append(hidden(x)))
    seen = []
    with lab.emulate(model, "mxfp4") as run:
        model(x)
    assert torch.equal(seen[0], hidden(x)) and run.coverage == 0.5 and run.uncovered == [("", "linear")]


def test_other_threads_and_replicas():
    model, x = nn.Sequential(mlp(), nn.TransformerEncoderLayer(32, 2, 32, 0)), torch.randn(4, 32)
    plan = {"*": "mxfp4", "*.out_proj": "bf16"}
    expected = under(plan, model, x)

    def replica(module):
        """As `nn.DataParallel` makes them, which needs CUDA."""
        twin = module._replicate_for_data_parallel()
        twin._modules = {name: replica(child) for name, child in module._modules.items()}
        for name, parameter in module._parameters.items():
            setattr(twin, name, None if parameter is None else parameter.clone())
        return twin

    with lab.emulate(model, plan) as run, ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda each: each(x), [model, replica(model), replica(model)]))
        assert pool.submit(lambda: torch._C._len_torch_function_stack()).result() == 0
    assert all(torch.equal(output, expected) for output in outputs) and run.table().layer.nunique() == 8


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert", [lambda m: torchscript("script")(m), lambda m: torchscript("trace")(m, torch.ones(4, 32))]
)
def test_scripted_and_traced_modules_are_listed_or_refused(convert):
    model, x = nn.Sequential(convert(mlp()), mlp()), torch.randn(4, 32)
    with lab.emulate(model, "mxfp4") as run:
        model(x)
    assert run.coverage == 0.5 and run.uncovered == [("0", "TorchScript")]
    with pytest.raises(ValueError, match="before scripting"):
        under("mxfp4", model[0], x)


def test_an_exported_module_is_covered():
    model, x = mlp(), torch.randn(4, 32)
    program = torch.export.export(model, (x,))
    with warnings.catch_warnings(action="ignore"):
        decomposed = program.run_decompositions()
    for each in program, decomposed:
        assert torch.equal(
            under({"0": "mxfp4", "2": "mxfp8"}, each.module(), x),
            under({"0": "mxfp4", "2": "mxfp8"}, model, x),
        )


@pytest.mark.parametrize(
    ("kind", "gates", "op"),
    [
        (nn.LSTMCell, 4, "lstm_cell"),
        (nn.GRUCell, 3, "gru_cell"),
        (nn.RNNCell, 1, "rnn_tanh_cell"),
        (nn.GRU, 3, "gru"),
    ],
)
def test_recurrent_layers_are_listed(kind, gates, op):
    model, x = nn.Sequential(nn.Linear(32, 32), kind(32, 32)), torch.randn(4, 32)
    with lab.emulate(model, "mxfp4") as run:
        model(x)
    assert run.uncovered == [("1", op)] and run.coverage == pytest.approx(1 / (1 + 2 * gates))
    with pytest.raises(ValueError, match=f"'1' asks for mxfp4.*{op}"):
        under({"*": "bf16", "1": "mxfp4"}, model, x)


@torch.library.custom_op("tests::product", mutates_args=())
def custom_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.T


def scripted_product(x, weight):
    return x @ weight.T


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("make", "op"),
    [
        (lambda: custom_product, "tests::product"),
        (lambda: torchscript("script")(scripted_product), "unseen code"),
        (lambda: lambda x, w: ThreadPoolExecutor(1).submit(functional.linear, x, w).result(), "unseen code"),
    ],
)
def test_a_kernel_of_its_own_is_listed(make, op):
    model, kernel = mlp(), make()
    model[2].forward = lambda x: kernel(x, model[2].weight)
    with lab.emulate(model, "mxfp4") as run:
        model(torch.randn(4, 32))
    assert run.coverage == 0.5 and run.uncovered == [("2", op)]


def test_a_hand_written_backward_is_listed():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight.T

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            return dy @ weight, dy.T @ x

    layer, x, dy = nn.Linear(32, 32, bias=False), torch.randn(32, 32, requires_grad=True), torch.randn(32, 32)
    layer.forward = lambda x: Fused.apply(x, layer.weight)
    with lab.emulate(layer, "mxfp4") as run:
        layer(x).backward(dy)
    assert torch.equal(x.grad, dy @ layer.weight) and run.coverage == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"*": "bf16", "norm": "nvfp4"}, "'norm' asks for nvfp4, and can reach no matrix product"),
        ({"*": "bf16", "conv": "fp8"}, "convolutions=True"),
        ({"*": "bf16", "words": "fp8"}, "'words' asks for fp8, and reached no product"),
        ({"conv": "bf16"}, "covered none.*conv1d"),
        ({"spare": "fp8"}, "covered none"),
    ],
)
def test_a_plan_that_reaches_nothing_is_an_error(plan, message):
    parts = {"words": nn.Embedding(9, 8), "conv": nn.Conv1d(3, 3, 1), "norm": nn.LayerNorm(8)}
    model = nn.Module()
    for name, part in (parts | {"head": nn.Linear(8, 8), "spare": nn.Linear(8, 8)}).items():
        model.add_module(name, part)
    model.forward = lambda ids: model.head(model.norm(model.conv(model.words(ids))))
    with pytest.raises(ValueError, match=message):
        under(plan, model, torch.arange(3))
    assert under({"*": "fp8", "norm": "fp32", "spare": "nvfp4"}, model, torch.arange(3)).isfinite().all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("margin", [0, 2])
def test_evaluation_takes_its_first_scale_from_the_tensor(mode, margin):
    layer, x = nn.Linear(32, 32, bias=False), 1e3 * torch.randn(8, 32)
    how = lab.Delayed(margin=margin)
    recipe = lab.Recipe("delayed", *[lab.Product(how, how)] * 3)
    with lab.emulate(layer, recipe) as run:
        with mode():
            outputs = [layer(x * size) / size for size in (1, 64)]
        layer(x)
    assert all((y - layer(x)).norm() < 0.05 * y.norm() for y in outputs)
    scales = run.table().query("tensor == 'x'").scale.tolist()
    assert scales == pytest.approx([float(x.abs().max()) * size * 2**margin / 448 for size in (1, 64)] + [1])


def test_a_reentrant_checkpoint_is_training_although_its_gradients_are_off():
    layer, x = nn.Linear(4, 4), torch.full((2, 4), 7.0, requires_grad=True)
    with lab.emulate(layer, "fp8") as run:
        for _ in range(2):
            checkpoint(layer, x, use_reentrant=True).sum().backward()
    assert run.table().query("tensor == 'x' and product == 'fprop'").scale.tolist() == [1, 7 / 448]


@pytest.mark.filterwarnings("error:.*global hooks")
def test_compiled_models_run_eagerly_inside_the_block_only():
    import transformers

    def backend(graph, _):
        return lambda *args: compiled_calls.append(1) or graph(*args)

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
    ids, plan, compiled_calls = torch.randint(32, (1, 8)), {"*": "mxfp4", "model.layers.0.mlp": "bf16"}, []
    expected, compiled = under(plan, model, ids).logits, torch.compile(model, backend=backend)
    with lab.emulate(compiled, plan) as run:
        assert torch.equal(compiled(ids).logits, expected)
    with lab.emulate(model, plan):
        assert torch.equal(torch.compile(model, backend=backend)(ids).logits, expected)
    assert not compiled_calls and "lm_head" in set(run.table().layer)
    assert torch.allclose(compiled(ids).logits, model(ids).logits) and compiled_calls


class Regions(nn.Module):
    """One layer and one bare weight, used several times in nested and neighbouring checkpoints."""

    def __init__(self):
        super().__init__()
        self.layer, self.bare, self.kinds = (
            nn.Linear(32, 32),
            nn.Parameter(torch.randn(32, 32) / 6),
            (None, None),
        )

    def region(self, level, function, *args):
        reentrant = self.kinds[level]
        return function(*args) if reentrant is None else checkpoint(function, *args, use_reentrant=reentrant)

    def inner(self, x, transposed):
        return self.layer(x @ transposed).tanh()

    def outer(self, x):
        return self.layer(self.region(1, self.inner, self.layer(x).tanh(), self.bare.T)).tanh()

    def forward(self, x):
        return self.region(0, self.outer, self.region(0, self.outer, x))


STOCHASTIC = lab.Product(*[lab.Scheme("e4m3", rounding="stochastic")] * 2)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    "recipe", ["fp8", "nvfp4", lab.Recipe("random", *[STOCHASTIC] * 3)], ids=["fp8", "nvfp4", "random"]
)
@pytest.mark.parametrize(
    "kinds",
    [(True, None), (False, None), (True, True), (False, False), (True, False), (False, True)],
    ids=str,
)
@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing_changes_nothing_wherever_backward_runs(recipe, kinds, inside):
    def gradients(kinds):
        model.kinds, run = kinds, lab.emulate(model, recipe)
        model.zero_grad()
        for x in batches:
            with run:
                loss = model(x).square().sum()
                if inside:
                    loss.backward()
            if not inside:
                loss.backward()
        return [p.grad for p in model.parameters()], run.state_dict(), run.flops()

    model, batches = Regions(), [(torch.randn(16, 32) * size).requires_grad_() for size in (1, 9, 3)]
    (expected, state, flops), (got, same_state, same_flops) = gradients((None, None)), gradients(kinds)
    assert all((a - b).norm() < 1e-6 * b.norm() for a, b in zip(got, expected, strict=True))
    assert state == same_state and flops.equals(same_flops)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_plain_forward_pass_is_recomputed_plainly_inside_the_block(reentrant):
    model, x = mlp(), torch.randn(4, 32, requires_grad=True)
    expected, loss = (
        torch.autograd.grad(model(x).sum(), x),
        checkpoint(model, x, use_reentrant=reentrant).sum(),
    )
    with lab.emulate(model, "mxfp4"):
        loss.backward()
    assert torch.equal(x.grad, expected[0])


def test_a_finished_graph_keeps_nothing_alive():
    model, x = mlp(), torch.randn(4, 32, requires_grad=True)
    gc.disable()
    try:
        with lab.emulate(model, "fp8"):
            hidden = x * 2
            reference, loss = weakref.ref(hidden), checkpoint(model, hidden, use_reentrant=True).sum()
            del hidden, loss
            assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_steps_and_scales_advance_after_an_interrupt(where):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x = nn.Sequential(mlp()), torch.ones(4, 32, requires_grad=True)
    with lab.emulate(model, "fp8") as run:
        hook = (
            model[0][2].register_forward_pre_hook(interrupt)
            if where == "forward"
            else x.register_hook(interrupt)
        )
        with pytest.raises(KeyboardInterrupt):
            model(x).sum().backward()
        hook.remove()
        for size in 7, 14, 1:
            (model(x * size) * size).sum().backward()
    scales = run.table().query("product == 'wgrad' and step == 3").set_index(["layer", "tensor"]).scale
    assert run.steps == 4 and scales["0.0", "x"] == 14 / 448 and scales["0.2", "dy"] == 14 / 57344


def test_each_use_of_a_layer_draws_its_own_bits():
    model = nn.ModuleDict({"layer": nn.Linear(32, 32)})
    model.forward = lambda *inputs: sum(map(model.layer, inputs))
    inputs, dy = [torch.ones(16, 32, requires_grad=True) for _ in range(2)], torch.randn(16, 32)
    with lab.emulate(model, "nvfp4"):
        first, second = torch.autograd.grad(model(*inputs), inputs, dy)
    exact = dy @ lab.quantize(model.layer.weight, lab.Scheme("e2m1", (16, 16), "e4m3")).values
    assert abs(torch.cosine_similarity((first - exact).flatten(), (second - exact).flatten(), 0)) < 0.3


def test_a_shared_module_goes_by_either_name():
    shared, x = mlp(), torch.randn(4, 32)
    model = nn.Sequential(shared, nn.Tanh(), shared)
    assert torch.equal(under({"2.0": "mxfp4"}, model, x), under({"0.0": "mxfp4"}, model, x))
    with pytest.raises(ValueError, match="are one layer"):
        under({"0": "mxfp4", "2": "bf16"}, model, x)


def test_a_copy_made_under_cast_inputs_is_a_plain_model():
    model, x = mlp(), torch.randn(4, 32)
    with lab.emulate(model, lab.recipe("bf16", cast_inputs=True)):
        outputs = [twin(x) for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))]
    assert all(torch.equal(output, model(x)) for output in outputs)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: torch.vmap(m)(x), "vmap or grad"),
        (lambda m, x: torch.func.grad(lambda x: m(x).sum())(x), "vmap or grad"),
        (
            lambda m, x: torch.func.grad(lambda p: torch.func.functional_call(m, p, x).sum())(
                dict(m.named_parameters())
            ),
            "vmap or grad",
        ),
        (lambda m, x: m(torch.nested.nested_tensor([x, x[:2]])), "nested tensor"),
        (lambda m, x: m(torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)), "nested tensor"),
        (lambda m, x: torch.autograd.grad(m(x).sum(), x, create_graph=True), "create_graph"),
    ],
)
def test_clear_refusals(call, message):
    model, x = mlp(), torch.randn(4, 32, requires_grad=True)
    with pytest.raises(lab.Unsupported, match=message), lab.emulate(model, "mxfp8"):
        call(model, x)


def test_functional_call_is_covered():
    model, other, x = mlp(), mlp(), torch.randn(4, 32)
    with lab.emulate(model, {"0": "mxfp4"}):
        got = torch.func.functional_call(model, {k: v.clone() for k, v in other.state_dict().items()}, x)
    assert torch.equal(got, under({"0": "mxfp4"}, other, x))


@pytest.mark.slow
def test_memory_stays_within_the_budget_and_the_totals_stay_whole():
    model, x = mlp(), torch.randn(4, 32, requires_grad=True)
    with lab.emulate(model, "fp8", table_mb=0.2) as run:
        model(x).sum().backward()
        tracemalloc.start()
        for _ in range(299):
            model(x).sum().backward()
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    table, fixed_costs = run.table(), 0.15e6
    assert (
        held < 0.2e6 + fixed_costs
        and (table.groupby(["layer", "product", "tensor"]).tokens.sum() == 300 * 4).all()
    )
    steps = sorted(table.step.unique())
    assert steps[0] == -1 and steps[1:] == list(range(steps[1], 300)) and len(steps) > 10
    assert (table.groupby("step").size() == 12).all()


def test_no_function_of_torch_is_replaced():
    layer, x, seen = nn.Linear(4, 4), torch.ones(4, requires_grad=True), []
    x.register_hook(lambda _: seen.append(functional.linear))
    with lab.emulate(layer, "fp8"):
        layer(x).sum().backward()
    assert seen == [torch._C._nn.linear]


def test_an_optimisers_or_a_regularisers_products_are_left_alone():
    layer, x = nn.Linear(32, 32), torch.randn(16, 32)
    with lab.emulate(layer, "mxfp4") as run:
        layer(x).sum().backward()
        got = layer.weight.T @ layer.weight.grad, layer.weight @ x[0]
    assert torch.equal(got[0], layer.weight.T @ layer.weight.grad) and torch.equal(
        got[1], layer.weight @ x[0]
    )
    assert set(run.table().tokens) == {16} and run.uncovered == [("", "matmul")]


def test_a_method_that_is_called_directly_is_the_models_own_code():
    class Scoring(nn.Module):
        def __init__(self):
            super().__init__()
            self.key = nn.Parameter(torch.randn(32, 32))

        def score(self, x):
            return x @ self.key @ x.T

    model = Scoring()
    with lab.emulate(model, "mxfp4") as run:
        model.score(torch.randn(32, 32))
    assert run.coverage == 0.5


def test_a_gradient_that_a_fused_loss_computes_early_is_no_fprop():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.dx = torch.ones_like(y := x @ weight.T) @ weight
            return y.sum()

        @staticmethod
        def backward(ctx, _):
            return ctx.dx, None

    layer, x = nn.Linear(32, 32), torch.randn(4, 32, requires_grad=True)
    layer.forward = lambda x: Fused.apply(x, layer.weight)
    with lab.emulate(layer, "mxfp4") as run:
        layer(x).backward()
    assert torch.equal(x.grad, torch.ones(4, 32) @ layer.weight) and run.coverage == 0.5


def test_parameters_that_are_made_for_each_call_are_not_kept():
    def load(module, _):
        module.weight = nn.Parameter(torch.ones(4, 4))
        loaded.append(weakref.ref(module.weight))

    layer, loaded = nn.Linear(4, 4), []
    layer.register_forward_pre_hook(load)
    with lab.emulate(layer, "mxfp8") as run, torch.no_grad():
        for _ in range(5):
            layer(torch.ones(4))
        assert sum(each() is not None for each in loaded) == 1 and run.coverage == 1


def test_selective_checkpointing_in_bf16():
    model, x = mlp().bfloat16(), torch.randn(4, 32, dtype=torch.bfloat16, requires_grad=True)
    saving = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    with lab.emulate(model, "mxfp8"):
        outputs = model(x), checkpoint(model, x, use_reentrant=False, context_fn=saving)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in outputs))


def test_steps_advance_after_a_thread_has_exited_in_its_forward_pass():
    model, x = mlp(), torch.ones(4, 32)
    with lab.emulate(model, "fp8") as run, ThreadPoolExecutor(1) as pool:
        with model[2].register_forward_pre_hook(lambda *_: sys.exit()):
            assert isinstance(pool.submit(model, x).exception(), SystemExit)
        model(x), model(x)
    assert run.steps == 3 and run.table().scale.iloc[-1] != 1


def test_a_module_that_is_added_between_blocks_is_covered():
    model = mlp()
    run = lab.emulate(model, "mxfp8")
    model.append(nn.Linear(32, 32))
    with run:
        model(torch.ones(32))
    assert run.coverage == 1 and "3" in set(run.table().layer)


def test_a_run_inside_a_compiled_function_is_refused():
    def step(x):
        with run:
            return layer(x)

    run = lab.emulate(layer := nn.Linear(4, 4), "fp8")
    with pytest.raises(lab.Unsupported, match="around the call"):
        torch.compile(step, backend="eager")(torch.ones(4))


def test_runs_on_two_threads_equal_runs_on_one():
    def trained(model):
        run = lab.emulate(model, "fp8")
        for _ in range(150):
            with run:
                model(x).sum().backward()
        return run.state_dict(), run.coverage

    models, x, interval = [mlp(), mlp()], torch.randn(4, 32), sys.getswitchinterval()
    expected = list(map(trained, models))
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(trained, models)) == expected
    finally:
        sys.setswitchinterval(interval)


def test_a_model_that_was_compiled_before_the_block_counts_its_steps():
    model, x = nn.Sequential(mlp()), torch.randn(4, 32)
    compiled = torch.compile(model, backend="eager")
    with lab.emulate(model, "mxfp4") as run:
        outputs = [compiled(x) for _ in range(3)]
    assert run.steps == 3 and torch.equal(outputs[0], under("mxfp4", model, x))


def test_a_module_that_cannot_be_hashed_may_run_beside_the_model():
    class Loss(nn.Identity):
        __hash__ = None

    model, x = mlp(), torch.randn(4, 32)
    with lab.emulate(model, "mxfp4"):
        y = Loss()(model(x))
    assert torch.equal(y, under("mxfp4", model, x))


@pytest.mark.parametrize(("training", "table_mb"), [(True, 64), (False, 0.1)])
def test_threads_that_share_a_run_lose_no_record(training, table_mb):
    def work(_):
        with torch.set_grad_enabled(training):
            for _ in range(4):
                y = model(torch.randn(4, 16))
                if training:
                    y.sum().backward()
                run.entries.read()

    model, interval = nn.Sequential(*(nn.Linear(16, 16) for _ in range(20))), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with lab.emulate(model, "fp8", table_mb=table_mb) as run, ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert run.table().query("product == 'fprop' and tensor == 'x'").tokens.sum() == 4 * 4 * 20 * 4
    assert len(run.state_dict()["scalers"]) == 20 * training


def test_a_weight_whose_memory_was_freed_is_refused():
    layer, x, flat = nn.Linear(32, 32), torch.randn(4, 32), torch.randn(2048)
    layer.weight.data = flat[1024:].view(32, 32)  # as FSDP holds it
    with lab.emulate(layer, "mxfp8"):
        layer(x)
        flat.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="no memory"):
            layer(x)


def test_a_lazily_negated_input_keeps_its_sign():
    model, x = mlp(), torch.randn(4, 32)
    assert torch.equal(under("mxfp8", model, x._neg_view()), under("mxfp8", model, -x))
