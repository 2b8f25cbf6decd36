"""A CUDA or MPS device on a machine with none. The data stays on the CPU, under the device's rules.

Each storage is marked with the device that it pretends to be on, and tensors report that device. As on the
real one, mixing devices in an op raises, and so do `numpy()`, a generator of another device and, on MPS,
float64 and float8. The numbers come from CPU kernels, so this shows where code runs and not how a GPU rounds.
"""

import threading
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # it lists torch's functions on import, which must not be the patched ones
from stand_ins import operand_kernels
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from precision_lab import workshop
from precision_lab.core import kernels
from precision_lab.core.common import torch_private
from precision_lab.core.ops import default_device

aten, Tensor, CPU = torch.ops.aten, torch._C.TensorBase, torch.device("cpu")
ANYWHERE = "anywhere"  # made inside one of torch's own ops, which follows its inputs
FACTORIES = (
    "tensor as_tensor empty empty_strided zeros ones full arange linspace eye rand randn randint randperm"
)
LIKES = "empty_like zeros_like ones_like full_like rand_like randn_like"
METHODS = "new_empty new_zeros new_ones new_full new_tensor"
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
WAITING = aten._local_scalar_dense, aten.nonzero, aten.equal, aten.bincount, aten._unique2, aten.masked_select
PROPERTIES = SimpleNamespace(memory_clock_rate=1_600_000, memory_bus_width=5120)  # transformers reads these
local = threading.local()


def storage(x):
    with torch._C.DisableTorchFunction():
        return Tensor.untyped_storage(x)


def place(x):
    return getattr(storage(x), "place", CPU) if torch._C._has_storage(x) else CPU


def device_of(x):
    with torch._C.DisableTorchFunction():
        real = Tensor.device.__get__(x)
    return real if getattr(local, "unmasked", False) or place(x) in (CPU, ANYWHERE) else place(x)


def put(x, device):
    if device != ANYWHERE and device.type == "mps" and x.is_floating_point() and x.itemsize in (1, 8):
        raise TypeError(f"MPS has no {x.dtype}.")
    if torch._C._has_storage(x):
        storage(x).place = device
    return x


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def indexed(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device(device.type, device.index or 0) if device.type in ("cuda", "mps") else device


@contextmanager
def setting(name, value):
    before = getattr(local, name, None)
    setattr(local, name, value)
    try:
        yield
    finally:
        setattr(local, name, before)


class Rules(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, op.overloadpacket
        inputs = tensors_in([args, kwargs])
        device = getattr(local, "target", None) or self._common_device(op, inputs)
        self.gpu.waits += packet in WAITING and device not in (CPU, ANYWHERE)
        if op in (aten.mm.dtype, aten.bmm.dtype):  # which only CUDA has
            result = args[0].float() @ args[1].float()
        else:
            result = op(*args, **kwargs)
        given = {storage(x)._cdata for x in inputs if torch._C._has_storage(x) and place(x) != ANYWHERE}
        if packet is not aten.set_:
            for x in tensors_in(result):
                if torch._C._has_storage(x) and storage(x)._cdata not in given:
                    put(x, device)
        return result

    def _common_device(self, op, inputs):
        places = [place(x) for x in inputs]
        device = next((each for each in places if each not in (CPU, ANYWHERE)), None)
        if device is None:
            return (
                CPU
                if any(each == CPU and x.dim() for each, x in zip(places, inputs, strict=True))
                else ANYWHERE
            )
        if op.overloadpacket in (aten.copy_, aten.set_):
            return device if places[0] == ANYWHERE else places[0]
        for number, x in enumerate(inputs):
            is_scalar = not x.dim() and (number or not op._schema.is_mutable)
            is_index = op.overloadpacket in INDEXING and number and not x.is_floating_point()
            if places[number] == CPU and not (is_scalar or is_index):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device in {op}: {device} and cpu."
                )
        return device


class Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, device):
        ctx.source = device_of(x)
        with setting("target", device):
            return put(x.clone(), device)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.source), None


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.place = indexed(device)


def factory(real):
    def make(*args, **kwargs):
        source = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if real.__name__ == "new_tensor":  # torch makes it on the host, in an op that has no other input
            kwargs.setdefault("device", device_of(source))
        if kwargs.get("device") is None and (source is not None or getattr(local, "target", None)):
            return real(*args, **kwargs)
        device = indexed(kwargs.get("device") or CPU)
        if device.type == "meta":
            return real(*args, **kwargs)
        if real.__name__ == "as_tensor" and source is not None:
            return source.to(device, kwargs.get("dtype"))
        if (generator := kwargs.get("generator")) and getattr(generator, "place", CPU) != device:
            raise RuntimeError(f"Expected a generator for {device}.")
        kwargs["device"] = "cpu" if source is not None and source.is_meta else None
        with setting("target", device):
            return put(real(*args, **kwargs), device)

    make.__name__ = real.__name__
    return make


def tensor_patches(gpu):
    def to(x, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = device_of(args[0]), args[0].dtype
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        options = {"dtype": dtype or x.dtype, "memory_format": layout or torch.preserve_format}
        if device is None or indexed(device) == device_of(x):
            return Tensor.to(x, copy=copy, **options)
        if device.type == "cpu":
            gpu.waits += 1
            return Tensor.to(Move.apply(x, CPU), **options)
        return Move.apply(Tensor.to(x, **options), indexed(device))

    def numpy(x, force=False):
        if device_of(x) != CPU and not force:
            raise TypeError(f"can't convert {device_of(x)} device type tensor to numpy.")
        with _disable_current_modes():
            return Tensor.numpy(x, force=force)

    def tolist(x):
        gpu.waits += device_of(x) != CPU
        with _disable_current_modes():
            return Tensor.tolist(x)

    def is_on(kind):
        return property(lambda x: device_of(x).type == kind)

    return {
        **{f"is_{kind}": is_on(kind) for kind in ("cpu", "cuda", "mps")},
        **{name: factory(getattr(Tensor, name)) for name in METHODS.split()},
        "device": property(device_of),
        "to": to,
        "cpu": lambda x: to(x, "cpu"),
        "cuda": lambda x, device=None: to(x, device or "cuda"),
        "numpy": numpy,
        "tolist": tolist,
    }


class Driver:
    """Either driver takes only its own device's tensors. The CPU's loops stand in for Triton's."""

    def __init__(self, load, gpu, name):
        self._gpu = gpu
        self._module = (
            operand_kernels if name in operand_kernels.Driver.NAMES else load(name.replace("gpu.", "cpu."))
        )
        self._device = indexed("cuda") if name.startswith("gpu.") else CPU

    def __getattr__(self, kernel):
        def run(*arguments, **options):
            found = {place(x) for x in tensors_in([arguments, options])} - {ANYWHERE}
            assert found <= {self._device}, f"A kernel for {self._device} was given tensors on {found}."
            self._gpu.launches += self._device != CPU
            with setting("unmasked", True), _disable_current_modes():
                totals = getattr(self._module, kernel)(*arguments, **options)
            return totals if totals is None or self._device == CPU else torch.tensor(totals, device="cuda")

        return run


@contextmanager
def pretend_gpu(kind="cuda", capability=(8, 0)):
    """Gives counts of the `launches` of GPU kernels, and of the `waits` of the host for the device."""
    gpu = SimpleNamespace(launches=0, waits=0)
    run_thread, start_autocast = threading.Thread.run, torch.autocast.__init__
    hollow = torch_private.tensor_without_memory

    def run_under_rules(thread):
        with Rules(gpu):
            run_thread(thread)

    @contextmanager
    def only_the_rules():
        with _disable_current_modes(), Rules(gpu):
            yield

    def without_memory(subclass, like, dtype):
        with setting("unmasked", True):
            return put(hollow(subclass, like, dtype), place(like))

    def on_cpu(function):
        return lambda device_type="cpu": function("cpu")

    def autocast_on_cpu(self, device_type, *args, **kwargs):
        start_autocast(self, "cpu", *args, **kwargs)

    patches = {
        torch.Tensor: tensor_patches(gpu),
        torch: {name: factory(getattr(torch, name)) for name in f"{FACTORIES} {LIKES}".split()}
        | {name: on_cpu(getattr(torch, name)) for name in ("is_autocast_enabled", "get_autocast_dtype")}
        | {"Generator": Generator},
        torch.autocast: {"__init__": autocast_on_cpu},
        torch.backends.cuda: {"is_built": lambda: kind == "cuda"},
        torch.accelerator: {"current_accelerator": lambda check_available=False: None},  # as on a CPU build
        torch.cuda: {
            "is_available": lambda: kind == "cuda",
            "device_count": lambda: int(kind == "cuda"),
            "get_device_name": lambda device=None: "Pretend GPU",
            "get_device_capability": lambda device=None: capability,
            "get_device_properties": lambda device=None: PROPERTIES,
            "is_current_stream_capturing": lambda: False,
            "device": lambda device: nullcontext(),
            **dict.fromkeys(["synchronize", "set_device", "get_rng_state", "set_rng_state"], lambda *_: None),
        },
        torch.mps: dict.fromkeys(["synchronize", "get_rng_state", "set_rng_state"], lambda *_: None),
        threading.Thread: {"run": run_under_rules},
        torch_private: {"without_dispatch_modes": only_the_rules, "tensor_without_memory": without_memory},
        kernels.drivers: {"load": partial(Driver, kernels.drivers.load, gpu)},
        default_device: {"find_spec": lambda name: True, "_missing_build_tool": lambda: None},
        workshop.session: {"DEVICE": "cuda" if kind == "cuda" else "cpu"},
    }
    _device_constructors()  # cached, like the lists above
    with ExitStack() as undo:
        for owner, attributes in patches.items():
            for name, value in attributes.items():
                undo.enter_context(mock.patch.object(owner, name, value))
        undo.enter_context(mock.patch.dict("os.environ", {default_device.VARIABLE: ""}))
        default_device._obstacle.cache_clear()
        undo.callback(default_device._obstacle.cache_clear)
        undo.enter_context(Rules(gpu))
        yield gpu
