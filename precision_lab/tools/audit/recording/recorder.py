"""Writes the aten ops of a running call to a tape."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from precision_lab.core.common import torch_private
from precision_lab.core.common.trees import swap, tensors_in
from precision_lab.core.formats import Format
from . import aten
from .precision import of_dtype, of_format
from .source_locations import SourceLocation, SourceLocator
from .special_ops import as_rounding, narrowed_to, with_the_same_signs
from .tape import Op, Ref, Result, Storage, choices, history_of
from .tensors import is_dense, sample

Originals = Mapping[Any, torch.Tensor]  # by the name of a module's tensor, or by the tensor itself


class Failure(NamedTuple):
    """An op that raised an exception."""

    error: BaseException
    name: str
    operands: list[torch.Tensor]
    location: SourceLocation


@dataclass
class _Memory:
    """What is known of one block of torch's memory."""

    views: dict[torch.dtype, Storage] = field(default_factory=dict)  # by the dtype that it is seen as
    uninitialised: bool = False  # torch gave it no values, so any that it has came from outside
    exported: torch.Tensor | None = None  # its bytes when last seen, once NumPy can write to it


def _flat(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns all of x's storage as a vector of this dtype."""
    return torch.empty(0, dtype=dtype, device=x.device).set_(x.untyped_storage())


def _whole(storage: Storage) -> Ref:
    return Ref(storage, storage.dtype, torch.Size([storage.numel]), (1,), 0, storage.writer)


def _dense(tree: Any) -> list[torch.Tensor]:
    return [x for x in tensors_in(tree) if is_dense(x)]


def _is_leaf(x: torch.Tensor) -> bool:
    """Returns whether x collects a gradient. A parameter's view made under `no_grad` only claims to."""
    base = torch_private.base_of(x)
    return x.requires_grad and not (base is not None and base.requires_grad) and x.is_leaf


def _fits(x: torch.Tensor, dtype: torch.dtype) -> bool:
    """Returns whether the dtype is an integer or has at most 8 bits, and all of x is within its range."""
    precision = of_dtype(dtype)
    if not (precision and (precision.quantises or precision.wraps) and x.numel()) or x.is_complex():
        return False
    return precision.holds(x)


class Recorder(torch_private.DispatchMode):
    """A dispatch mode that runs each op as usual, and keeps what a replay needs to run it again."""

    def __init__(self, originals: Originals) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.results: list[Result] = []
        self.storages: list[Storage] = []
        self.unshadowed: Counter[tuple[str, str]] = Counter()  # by op and source
        self.locator = SourceLocator()
        self.originals, self.originals_used = originals, 0
        self.assigned_number: float | None = None  # while `x[index] = number` runs
        self.failure: Failure | None = None
        self._narrowed = {x.untyped_storage(): x for x in originals if isinstance(x, torch.Tensor)}
        self._memories = WeakKeyDictionary[torch.UntypedStorage, _Memory]()
        self._leaves: dict[int, torch.Tensor] = {}
        self._exported_to = ""  # "NumPy" or "Python numbers", once computed values have been handed to either
        self._bits_of: dict[Storage, Ref] = {}  # for integers that are a float's bits
        self._bits_listed_at: dict[Storage, str] = {}  # as unshadowed, until they turn out to be a rounding
        self._results_in: dict[Storage, list[Result]] = {}  # to be copied before that storage is written to

    def _memory(self, x: torch.Tensor) -> _Memory:
        return self._memories.get(key := x.untyped_storage()) or self._memories.setdefault(key, _Memory())

    def ref(self, x: torch.Tensor, made: bool = False) -> Ref:
        """Returns the tape's view of x. `made` says that the op being recorded has just made x."""
        memory, dtype = self._memory(x), x.dtype.to_real()
        numel = x.untyped_storage().nbytes() // dtype.itemsize
        if memory.exported is not None and not torch.equal(memory.exported, _flat(x, torch.uint8)):
            # NumPy has written to it.
            memory.exported, memory.views, memory.uninitialised = _flat(x, torch.uint8).clone(), {}, True
        storage = memory.views.get(dtype)
        if made or storage is None or storage.numel != numel:
            other_views = list(memory.views.values())
            storage = memory.views[dtype] = Storage(dtype, numel, x.device, role="temporary")
            if not made:
                self._adopt(storage, x, other_views)
        if _is_leaf(x) and id(x) not in self._leaves:
            self._leaves[id(x)] = x
            if storage.live is None:
                storage.live = _flat(x, dtype)
                self.storages.append(storage)
        return Ref(
            storage, x.dtype, x.shape, x.stride(), int(x.storage_offset()), storage.writer, x.is_conj()
        )

    def _adopt(self, storage: Storage, x: torch.Tensor, other_views: list[Storage]) -> None:
        """Takes values that no recorded op has produced as they are.

        `other_views` are the storages under which the same memory is known in other dtypes.
        """
        memory, values = self._memory(x), _flat(x, storage.dtype)
        if other_views or memory.uninitialised:
            storage.initial = values.clone()
            if memory.exported is not None:
                self._list_as_unshadowed("NumPy")
            elif len(memory.views) > 1:
                self._reinterpret(storage, other_views[0], values)
            return
        key = x.untyped_storage()
        storage.initial = storage.live = values
        storage.name, storage.role, whole = self.locator.tensors.get(key) or ("", "input", x)
        self.storages.append(storage)
        whole = self._narrowed.get(key, whole)
        original = self.originals.get(whole if key in self._narrowed else storage.name)
        if original is not None:
            self.originals_used += 1
            if original.shape != whole.shape:
                raise ValueError(
                    f"The original of {storage.name or 'a tensor'} has shape {tuple(original.shape)}, "
                    f"not {tuple(whole.shape)}."
                )
            if original.itemsize > whole.itemsize and whole.is_floating_point():
                self.record_rounding(original.detach().to(whole.device, copy=True), whole, "_to_copy")
                storage.initial = values.clone()

    def _reinterpret(self, storage: Storage, other: Storage, values: torch.Tensor) -> None:
        """Handles memory that is viewed as another dtype.

        Bit operations that amount to rounding a float are recorded as one rounding op.
        """
        if other.dtype.is_floating_point and other.numel == storage.numel and not values.is_floating_point():
            self._bits_of[storage] = _whole(other)
            if other.writer:  # the shadow has other bits
                source = self._bits_listed_at[storage] = self.locator.here().source
                self.unshadowed["view.dtype", source] += 1
            return
        if other.live is not None and other.writer:  # the same state, under its real dtype
            storage.live, storage.role, other.live = values, other.role, None
            self.storages.append(storage)
        if rounding := as_rounding(other, _whole(storage), values, self._bits_of):
            op, bits = rounding
            if bits in self._bits_listed_at:
                self.unshadowed -= Counter([("view.dtype", self._bits_listed_at.pop(bits))])
            storage.initial = None
            self._append(op, [values])
        elif any(op.base != "copy" for op in history_of(_whole(other))):  # deepcopy copies bytes
            self._list_as_unshadowed("view.dtype")

    def _list_as_unshadowed(self, name: str) -> None:
        self.unshadowed[name, self.locator.here().source] += 1

    def record_rounding(self, source: torch.Tensor, rounded: torch.Tensor, name: str) -> None:
        """Records a rounding from `source` to `rounded` that happened out of the dispatcher's sight."""
        read, target = self.ref(source), self.ref(rounded)
        op = Op(name, lambda x: x, [read], {}, [read], [], [target], self.locator.here())
        self._append(op, [rounded])

    def record_literal(self, data: Any, x: torch.Tensor) -> None:
        """Records that x has just been made by rounding the Python numbers in `data`."""
        if x.is_floating_point() and x.itemsize < 8 and is_dense(x):
            with torch_private.without_dispatch_modes():
                exact = torch.tensor(data, dtype=torch.float64, device=x.device)
                self.ref(x, made=True)
                self.record_rounding(exact, x, "lift_fresh")

    def run_kernel(
        self, name: str, kernel: Callable[[torch.Tensor], Any], x: torch.Tensor, format: Format, rounding: str
    ) -> Any:
        """Returns `kernel(x)`, recorded as one op.

        This library's kernels work on raw memory, so the dispatcher does not see them.
        """
        with torch_private.without_dispatch_modes(), torch_private.without_function_modes():
            read, result = self.ref(x), kernel(x)
            values = tensors_in(result)[0]
            target = self.ref(values, made=True)
            op = Op(name, kernel, [read], {}, [read], [], [target], self.locator.here())
            op.precision, op.only_rounds = of_format(format), True
            # Stochastic rounding does not excuse a quantiser, whose scale can still be bad.
            op.stochastic = name == "cast" and rounding == "stochastic"
            self._append(op, [values])
            return result

    def _append(self, op: Op, values: list[torch.Tensor]) -> None:
        op.index = len(self.ops)
        self.ops.append(op)
        for parent in {ref.writer for ref in op.reads if ref.writer}:
            parent.users.append(op)
        for ref, x in zip(op.targets, values, strict=True):
            ref.storage.writer, memory = op, self._memory(x)
            memory.views = {ref.storage.dtype: ref.storage}
            if memory.exported is not None:
                memory.exported = _flat(x, torch.uint8).clone()
            op.samples.append(sample(x.detach()))

    def keep_result(self, name: str, role: str, x: torch.Tensor, owner: Storage | None = None) -> None:
        """Keeps x as a result to judge, if a recorded op computed it."""
        if is_dense(x) and (ref := self.ref(x)).writer:
            result = Result(name, role, ref, x.detach(), owner)
            self.results.append(result)
            self._results_in.setdefault(ref.storage, []).append(result)

    def export(self, x: torch.Tensor, shared: bool) -> None:
        """Notes that x's values leave torch. `shared` says that NumPy can also write to its memory."""
        self.keep_result(f"a value read at {self.locator.here()}", "read", x)
        if is_dense(x) and x.is_floating_point():
            self._exported_to = "NumPy" if shared else self._exported_to or "Python numbers"
        if shared and is_dense(x):
            self._before_write(self.ref(x).storage)
            self._memory(x).exported = _flat(x, torch.uint8).clone()

    def keep_gradients(self) -> None:
        for leaf in list(self._leaves.values()):
            if leaf.grad is not None:
                owner = self.ref(leaf).storage
                name = owner.name or f"a {tuple(leaf.shape)} tensor"
                self.keep_result(f"the gradient of {name}", "gradient", leaf.grad, owner)

    def reassigned_state(self) -> Iterator[Result]:
        """Yields the modules' tensors that the call replaced, as `self.mean = 0.9 * self.mean + x` does."""
        for name, x in self.locator.current_tensors():
            if self._memory(x).views and (ref := self.ref(x)).writer and not ref.storage.name:
                yield Result(name, "state", ref, x.detach())

    def _before_write(self, storage: Storage) -> None:
        """Copies the initial values and the results that share this storage's memory."""
        if storage.initial is not None and storage.initial is storage.live:
            storage.initial = storage.initial.clone()
        for result in self._results_in.pop(storage, ()):
            result.actual = result.actual.clone()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass turns it into ops on plain tensors, which come back here
        with torch_private.without_function_modes():
            if aten.is_composite(func):  # only in inference mode do these arrive whole
                with self:
                    return torch_private.run_decomposed(func, *args, **kwargs)
            if func is torch.ops.aten.copy_.default and (typed := self._as_typed_copy(*args[:2])):
                self._record(func, typed, {})
                return args[0]
            if not (func.is_view or torch.Tag.inplace_view in func.tags):
                return self._record(func, args, kwargs)
            return self._view(func, args, kwargs)

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns the result of an op that only makes a view, which needs no entry on the tape."""
        result, base = func(*args, **kwargs), args[0]
        if func is torch.ops.aten.lift_fresh.default:  # a tensor made from Python's or NumPy's data
            if self._exported_to and base.dim():  # that data may have been computed from exported values
                self._list_as_unshadowed(self._exported_to)
            if self.assigned_number is not None:
                self.record_literal(self.assigned_number, result)
        if not is_dense(base):
            for x in _dense(result):
                self._memory(x).uninitialised = True
        elif _is_leaf(base):
            self.ref(base)  # a linear layer uses its weight only through a view
        return result

    def _as_typed_copy(self, target: torch.Tensor, source: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Returns both sides of a copy of raw bytes in the dtype that the source holds, or () if it is none.

        `deepcopy` copies a storage as bytes.
        """
        if not all(is_dense(x) and x.dtype == torch.uint8 for x in (target, source)):
            return ()
        is_whole = source.numel() == source.untyped_storage().nbytes() == target.untyped_storage().nbytes()
        dtypes = list(self._memory(source).views)
        if not is_whole or target.shape != source.shape or len(dtypes) != 1 or dtypes[0] == torch.uint8:
            return ()
        self._memory(target).uninitialised |= not self._memory(target).views
        return _flat(target, dtypes[0]), _flat(source, dtypes[0])

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns the op's result, after running it and writing it to the tape."""
        name, location = func.overloadpacket.__name__, self.locator.here()
        operands = tensors_in([args, *kwargs.values()])
        mutable = [
            args[at] if at < len(args) else kwargs.get(key) for at, key in aten.written_arguments(func)
        ]
        dense, written = _dense(operands), _dense(mutable)
        only_read = [x for x in dense if "_like" not in name and not any(x is other for other in written)]
        if any(memory.uninitialised and not memory.views for memory in map(self._memory, only_read)):
            self.unshadowed["a kernel outside torch", location.source] += 1
        refs = {id(x): self.ref(x) for x in dense}
        for x in written:
            self._before_write(refs[id(x)].storage)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.failure = Failure(error, f"{func.namespace}.{name}", operands, location)
            raise

        returned = _dense(result)
        if name in aten.UNINITIALISED:
            for x in returned:
                self._memory(x).uninitialised = True
            return result
        all_dense = len(dense + returned) == len(operands + tensors_in(result))
        replayed = with_the_same_signs(name, func, result) if name in aten.SIGN_AMBIGUOUS else func
        foreign = func.namespace not in ("aten", "prims") or not all_dense or replayed is None
        random = aten.is_random(func, args, kwargs)
        is_coarse_draw = aten.base_name(name) in aten.UNIFORM_DRAWS and returned[0].itemsize < 4
        if is_coarse_draw or (only_read and (foreign or random)):
            self.unshadowed[f"{func.namespace}.{name}", location.source] += 1
        if foreign or not (returned or written):  # the values go where a replay cannot follow them
            for x in only_read:
                self.keep_result(f"a value read at {location}", "lost" if foreign else "read", x)

        refs |= {id(x): self.ref(x) for x in written if x.shape != refs[id(x)].shape}  # resized by out=
        given_memory, new_memory = {x.untyped_storage() for x in dense}, set()
        outputs: list[Ref | None] = []
        for x in returned:  # several results may be views of one new buffer
            key = x.untyped_storage()
            outputs.append(None if key in given_memory else self.ref(x, made=key not in new_memory))
            new_memory.add(key)
        values = written + [x for x, ref in zip(returned, outputs, strict=True) if ref]
        if values:
            given = args
            args, *named = swap([args, *kwargs.values()], torch.Tensor, lambda x: refs.get(id(x)))
            reads, writes = ([refs[id(x)] for x in tensors] for tensors in (dense, written))
            keywords = dict(zip(kwargs, named, strict=True))
            op = Op(name, replayed or func, args, keywords, reads, writes, outputs, location)
            op.opaque = foreign or random or name == "_amp_update_scale_"
            op.fits = op.is_cast and _fits(dense[-1], values[0].dtype)
            if not written and (format := narrowed_to(op.base, func, given, kwargs, result)):
                op.narrowed_to, op.precision = format, of_format(format)
            self._append(op, values)
            self._keep_for_replays(op, values)
        return result

    def _keep_for_replays(self, op: Op, values: list[torch.Tensor]) -> None:
        """Keeps what a replay cannot compute again: a dropout mask, choices, and data-dependent results."""
        if op.name == "native_dropout" and op.args[2] is not False:
            mask, probability = values[1].clone(), op.args[1]
            scale = 1 / (1 - probability) if probability < 1 else 0
            op.function = lambda x, *_: (x * mask * scale, mask)
        if op.base in aten.CHOICES:
            op.chosen = choices(op, values[-1])
        if op.base in ("sin", "cos") and not op.location.backward:
            self.keep_result(f"the {op.base} table at {op.location}", "table", values[0])
        is_lookup = op.name.startswith(("index", "masked_s"))
        masked = is_lookup and any(ref.dtype == torch.bool for ref in op.reads)
        tags = getattr(op.function, "tags", ())
        if op.opaque or masked or (torch.Tag.dynamic_output_shape in tags and op.name != "index"):
            op.saved = [x.detach().clone() for x in values]
            if not op.opaque and not op.writes:
                self._record_size(op, values[0])

    def _record_size(self, op: Op, result: torch.Tensor) -> None:
        """Records the size of a data-dependent result as a result of its own.

        A replay cannot go on from a result of another shape, so the size is judged by itself.
        """

        def size(*args: Any, **kwargs: Any) -> torch.Tensor:
            return torch.tensor(tensors_in(op.function(*args, **kwargs))[0].numel(), dtype=torch.float64)

        actual_size = torch.tensor(result.numel(), dtype=torch.float64)
        target = self.ref(actual_size, made=True)
        self._append(
            Op(op.name, size, op.args, op.kwargs, op.reads, [], [target], op.location), [actual_size]
        )
        self.keep_result(f"the size of the result of {op.name} at {op.location}", "lost", actual_size)
