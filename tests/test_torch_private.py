"""Each private call of torch that the library makes, so that a release which changes one fails here first."""

import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from precision_lab.core.common import torch_private as private

aten = torch.ops.aten


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, _, args=(), kwargs=None):
        self.seen.append(func.__name__)
        return func(*args, **kwargs or {})


def test_no_other_module_makes_a_private_call():
    package = Path(private.__file__).parents[2]
    # The others name torch's functions only in text: in a pickle, and in exported code.
    paths = [
        p
        for p in package.rglob("*.py")
        if not {p.stem, *p.relative_to(package).parts} & {"torch_private", "torch_file", "export"}
    ]
    calls = {
        call for p in paths for call in re.findall(r"\btorch(?:\.\w+)*\._[a-zA-Z]\w*", p.read_text("utf-8"))
    }
    assert calls <= {"torch._scaled_mm"}  # a kernel, which the torch backend's own tests run


def test_each_name_is_tested_here():
    own = Path(__file__).read_text("utf-8")
    source = Path(private.__file__).read_text("utf-8")
    names = re.findall(r"^(?:def )?([a-zA-Z]\w*)(?:\(| =)", source, re.MULTILINE)
    assert [name for name in names if f"private.{name}" not in own] == ["Surround"]


def test_function_modes_and_autocast_can_be_listed_and_suspended():
    x = torch.ones(2, 2)
    with Functions() as mode, torch.autocast("cpu"):
        assert private.function_modes() == [mode]
        with private.without_function_modes(), private.without_autocast():
            assert (x @ x).dtype == torch.float32
    assert "matmul" not in mode.seen and private.function_modes() == []


def test_dispatch_modes_can_be_found_and_suspended():
    class Ops(private.DispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            raise AssertionError

    with Ops() as mode:
        assert private.dispatch_mode() is mode
        with private.without_dispatch_modes():
            assert torch.ones(2).sum() == 2 and private.dispatch_mode() is None


def test_a_functions_body_runs_under_a_mode():
    x = torch.ones(2, 2)
    with Functions() as mode:
        result = private.body_of(functional.normalize)(x, p=1)
    assert "normalize" not in mode.seen and "norm" in mode.seen and torch.equal(result, x / 2)


def test_operators():
    x = torch.ones(2, 2)
    assert private.operator_name(aten.mm.default) == private.operator_name(aten.mm) == "aten::mm"
    assert private.operator_name(torch.mm) is None and isinstance(aten.mm.default, private.Operator)
    assert [argument.name for argument in private.schema_of(aten.mm.default).arguments] == ["self", "mat2"]
    assert private.has_kernel(aten.mm.default, "CPU") and not private.has_kernel(aten.einsum.default, "CPU")
    assert torch.equal(private.run_decomposed(aten.linear.default, x, x), 2 * x)


def test_transforms_are_noticed():
    seen = []
    torch.vmap(lambda x: seen.append((private.under_func_transform(), private.has_storage(x))) or x)(
        torch.ones(2)
    )
    assert seen == [(True, False)] and not private.under_func_transform()


def test_a_dtensors_local_shard():
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        x = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (1,)))
        assert private.local_shard(x) is private.local_shard(x)
        assert private.storage_address(x.to_local()) == private.storage_address(private.local_shard(x))
    finally:
        dist.destroy_process_group()


def test_a_subclass_without_memory():
    class Constant(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return torch.tensor(7.0)

    like = torch.ones(4, 6, dtype=torch.bfloat16)[1:].T
    x = private.tensor_without_memory(Constant, like, torch.float32)
    assert (x.shape, x.stride(), x.storage_offset(), x.dtype) == (like.shape, like.stride(), 6, torch.float32)
    assert type(x.sum()) is torch.Tensor and x.sum() == 7


def test_tensors():
    x = torch.ones(4, requires_grad=True) * 1
    view, before = x.view(2, 2), private.version_of(x)
    assert private.base_of(view) is x and private.base_of(private.as_no_view(view)) is None
    assert private.storage_address(view) == private.storage_address(x) != private.storage_address(x + 1)
    assert private.as_no_view(view).requires_grad and private.version_of(x.add_(1)) == before + 1


def test_modules():
    norm = nn.BatchNorm1d(2)
    assert private.own_parameters(norm)["weight"] is norm.weight
    assert private.own_buffers(norm)["running_mean"] is norm.running_mean
    shared = private.shared_with_replicas(norm)
    assert shared is private.shared_with_replicas(norm._replicate_for_data_parallel())
    assert shared is not private.shared_with_replicas(nn.BatchNorm1d(2))


def test_the_backward_pass_and_its_nodes():
    def hook(*_):
        seen.append((private.backward_pass() is not None, private.running_node_number()))
        private.after_backward(lambda: seen.append(float(x.grad)))

    x, seen = torch.ones((), requires_grad=True), []
    y = x * 3
    number = private.last_node_number()
    y.grad_fn.register_prehook(hook)
    y.backward()
    assert seen == [(True, number), 3] and private.backward_pass() is private.running_node_number() is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_can_be_surrounded(reentrant):
    @contextmanager
    def surround():
        events.append("before")
        try:
            yield
        finally:
            events.append("after")

    def region(x):
        events.append("ran")
        if len(events) == 1:
            (found,) = *private.enclosing_functions(), *private.enclosing_checkpoints()
            private.surround_recomputation(found, surround)
        return x.sin()

    events = []
    checkpoint(region, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    assert events == ["ran", "before", "ran", "after"]
    with torch.autograd.graph.save_on_cpu():
        assert list(private.enclosing_checkpoints()) == [None] == list(private.enclosing_checkpoints())


def test_running_functions_are_found_in_every_style():
    class Outer(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x):
            contexts.append(ctx)
            return WithoutContext.apply(x)

        @staticmethod
        def backward(ctx, gradient):
            return WithoutContext.apply(gradient)

    class Heir(Outer):
        @staticmethod
        def forward(ctx, x):
            return Outer.forward(ctx, x)

    class WithoutContext(torch.autograd.Function):
        @staticmethod
        def forward(x):
            seen.append(list(private.enclosing_functions()))
            return x + 1

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

    contexts, seen = [], []
    Heir.apply(torch.ones((), requires_grad=True)).backward()
    assert seen == [[None, *contexts], [None]] and list(private.enclosing_functions()) == []


def test_is_compiled():
    plain, in_place = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    in_place.compile()
    assert private.is_compiled(in_place) and private.is_compiled(torch.compile(plain))
    assert not private.is_compiled(plain)
    assert private.compiled_from(torch.compile(plain)) is private.compiled_from(plain) is plain
    for change, expected in (torch.compiler.disable, False), (torch.compile, True):
        layer = torch.nn.Linear(2, 2)
        layer.forward = change(layer.forward)
        assert private.is_compiled(layer) == expected and not private.is_compiled_in_place(layer)


def test_a_compiled_call_is_surrounded():
    layer = torch.nn.Identity()
    layer.compile(backend="eager")
    with private.surrounding_compiled_call(layer, lambda call, x: call(x) + 1):
        assert layer(torch.ones(())) == 2
    assert layer(torch.ones(())) == 1


def test_a_hook_after_every_module_leaves_nothing_behind():
    calls = []
    with private.hook_after_every_module(lambda *given: calls.append(given[1:])):
        nn.Identity()(input=3)
    assert calls == [((), {"input": 3}, 3)] and not nn.modules.module._has_any_global_hook()


def test_checkpoints_and_compiled_graphs_are_told_from_other_functions():
    x = torch.ones(2, requires_grad=True)
    graph = torch.compile(lambda x: x.sin(), backend="aot_eager")(x).grad_fn
    contexts = checkpoint(torch.sin, x, use_reentrant=True).grad_fn, graph
    assert list(map(private.is_checkpoint, contexts)) == [True, False]
    assert list(map(private.is_compiled_graph, contexts)) == [False, True]


def test_the_quick_checks_agree_with_the_full_ones():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(private.may_be_in_region())
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return 3 * gradient

    x, seen = torch.ones(2, 3, requires_grad=True), [private.may_be_in_region()]
    private.bare_apply(Doubled)(x).sum().backward()
    checkpoint(lambda x: seen.append(private.may_be_in_region()) or x.sin(), x, use_reentrant=False)
    with torch.inference_mode():
        seen.append(private.may_be_in_region())
    assert seen == [False, True, True, False] and (x.grad == 3).all() and not private.dispatch_modes()
    view = private.unshared_view(2 * x, size=(6,))
    assert view.shape == (6,) and view.requires_grad and private.base_of(view) is None
