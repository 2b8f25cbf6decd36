"""How the card adds, on inputs that tell the models apart. The products run in a layer under `emulate`.

There are two kinds of input. In one, each sum lies within a single instruction, which shows the adder alone.
In the other, the sums are long and positive, which shows how long the library lets one accumulator run.
A card that has a row in `GPUS` must give its bits on both.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import nn

from precision_lab.core.backends.device import attached_gpu
from precision_lab.core.backends.gemm import gemm
from precision_lab.core.common.errors import Unsupported
from precision_lab.core.formats import FP32
from precision_lab.core.hardware import GPU, GPUS
from precision_lab.core.ops.casts.scheme import Scheme, get_scheme
from precision_lab.core.ops.products.split_k import split_that_fits
from precision_lab.core.ops.products.tensor_core import can_run, make_program
from precision_lab.core.ops.timing import milliseconds
from precision_lab.core.recipes import Product, Recipe
from precision_lab.models.emulation.emulate import emulate
from .report import Difference, Fit, KernelCheck, PendingCheck, equal_share, relative_difference

ROWS = 32  # each operand repeats this many, so that the card gets a large product and the models a small one
LONG = 8192
INTERVALS = (32, 64, 128, 256, 512, 1024, 2048, 4096, None)

# Scales are powers of two, so the order in which a kernel applies them changes nothing.
SCHEMES = {
    **{name: get_scheme(name) for name in ("fp16", "bf16", "tf32")},
    "fp8": Scheme("e4m3", scale="pow2"),
    **{name: get_scheme(name) for name in ("fp8_rowwise", "fp8_block", "mxfp8")},
}
INSTRUCTIONS = ("fp16", "bf16", "tf32", "fp8")  # a card's row is found from these
NAMES = {"torch": tuple(SCHEMES), "te": ("fp8", "fp8_block", "mxfp8")}

OperandPair = tuple[torch.Tensor, torch.Tensor]  # the product is a @ bᵀ


@cache
def _operands(name: str, long: bool) -> OperandPair:
    """Returns a and b: positive for a long sum, or with each row of a nonzero for just one instruction.

    Magnitudes are spread over all the binades of E4M3, so that alignment cuts bits from most terms.
    """
    generator, length = torch.Generator().manual_seed(0), LONG if long else 1024
    a, b = torch.empty(2, ROWS, length).uniform_(-6, 8.8, generator=generator).exp2()
    if long:
        return a, b
    terms = 256 // (32 if name == "tf32" else SCHEMES[name].format.bits)  # an instruction reads 32 bytes
    instruction = torch.randint(length // terms, (ROWS, 1), generator=generator)
    signs = torch.randint(2, a.shape, generator=generator) * 2 - 1
    return a * signs * (torch.arange(length) // terms == instruction), b


@cache
def _modelled(name: str, long: bool, gpu: GPU, every: int | None, split_k: int | None = None) -> torch.Tensor:
    """Returns the product as the CPU emulates it."""
    a, b = _operands(name, long)
    return gemm(a, b.T, inputs=SCHEMES[name], hardware=gpu, promote_every=every, split_k=split_k).values


def _runs_on(gpu: GPU, name: str, every: int | None = None) -> bool:
    return can_run(gpu, (SCHEMES[name], SCHEMES[name]), FP32, every)


def _in_a_layer(
    product: str, a: torch.Tensor, b: torch.Tensor, recipe: Recipe, backend: str
) -> Callable[[], torch.Tensor]:
    """Returns a function that computes a @ bᵀ as a linear layer's fprop, dgrad or wgrad."""
    unused = a.new_zeros(len(a), len(b))
    x, weight, dy = {"fprop": (a, b, unused), "dgrad": (unused, b.T, a), "wgrad": (b.T, unused, a.T)}[product]
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.contiguous(), requires_grad=product == "wgrad")
    x = x.clone(memory_format=torch.contiguous_format).requires_grad_(product == "dgrad")

    def run() -> torch.Tensor:
        with torch.enable_grad(), emulate(layer, recipe, backend):
            y = layer(x)
            if product == "fprop":
                return y
            return torch.autograd.grad(y, x if product == "dgrad" else layer.weight, dy)[0]

    return run


class Card:
    """The checks of how one card adds. As they run, they append to `fits` and narrow down `matches`."""

    def __init__(self, device: torch.device, size: int, fits: list[Fit]) -> None:
        self._device, self._copies, self._fits = device, size // ROWS, fits
        self._row, self._matches_by_format = attached_gpu(device), dict[str, set[str]]()

    @property
    def matches(self) -> list[str]:
        """The rows of `GPUS` that agree with every kind of instruction that has run."""
        if not self._matches_by_format:
            return []
        return [name for name in GPUS if all(name in names for names in self._matches_by_format.values())]

    def trials(self, backend: str) -> Iterator[PendingCheck]:
        """Yields the checks of single instructions, and then those of long sums, which need their matches."""
        against = f"emulated {self._row}"
        for name in NAMES[backend]:
            check = KernelCheck(f"one instruction, {name}", backend, against)
            yield check, partial(self._one_instruction, check, name)
        for name in NAMES[backend]:
            has_choice = name in ("fp8", "fp8_rowwise")
            for product in ("fprop", "dgrad", "wgrad") if has_choice else ("fprop",):
                split = product != "fprop"  # as in the presets
                label = f"long sum, {name}"
                if has_choice:
                    label += f" {product}, {'split' if split else 'fast'}"
                check = KernelCheck(label, backend, against)
                yield check, partial(self._long_sum, check, name, product, split)

    def _run(
        self, name: str, long: bool, backend: str, product: str, split: bool
    ) -> tuple[torch.Tensor, float]:
        """Returns the card's result, as copies × copies × ROWS × ROWS, and its time."""
        a, b = (x.repeat(self._copies, 1).to(self._device) for x in _operands(name, long))
        settings = Product(SCHEMES[name], SCHEMES[name], split_accumulator=split)
        run = _in_a_layer(product, a, b, Recipe(name, settings, settings, settings), backend)
        got = run().cpu().reshape(self._copies, ROWS, self._copies, ROWS).transpose(1, 2)
        return got.double(), milliseconds(run, self._device, repeats=1)

    def _own_row(self, name: str) -> GPU:
        """Returns the card's row of `GPUS`. Raises Unsupported if it has none that can run this scheme."""
        if self._row is None:
            raise Unsupported("the card has no row to be held to, so only its best fit is given")
        if not _runs_on(self._row, name):
            raise Unsupported(f"the row {self._row} has no instruction for it")
        return self._row

    def _one_instruction(self, check: KernelCheck, name: str) -> Difference:
        got, time = self._run(name, False, check.real, "fprop", True)
        models = {gpu.name: _modelled(name, False, gpu, None) for gpu in GPUS.values() if _runs_on(gpu, name)}
        distances = {row: relative_difference(got, model.expand_as(got)) for row, model in models.items()}
        nearest = [row for row in models if distances[row] == min(distances.values())]
        self._fits.append(Fit(check.op, check.real, nearest, None, equal_share(got, models[nearest[0]])))
        if check.real == "torch" and name in INSTRUCTIONS:
            self._matches_by_format[name] = {row for row in models if not distances[row]}
        row = self._own_row(name).name
        return Difference(equal_share(got, models[row]), distances[row], 0.0, time)

    def _long_sum(self, check: KernelCheck, name: str, product: str, split: bool) -> Difference:
        """Returns the card's difference from a recipe's emulation, with any split of K that it shows."""
        got, time = self._run(name, True, check.real, product, split)
        gpu, scheme = self._row or next((GPUS[row] for row in self.matches), None), SCHEMES[name]
        if gpu is None or not _runs_on(gpu, name):
            raise Unsupported("no row describes this kernel")
        program = make_program(gpu, (scheme, scheme), FP32, None)
        if program.step.promote_every and program.core.sum_bits == 23:
            raise Unsupported("this card runs FP8 blocks as MXFP8, which the emulation does not")
        every = (
            Product(scheme, scheme, split_accumulator=split).promote_every(gpu) or program.step.promote_every
        )
        model = partial(_modelled, name, True, gpu)
        if split_k := split_that_fits(got[0, 0], partial(model, every or None), LONG):
            check.against += f", split_k={split_k}"
        best, expected = every or None, model(every or None, split_k)
        nearest = expected
        if equal_share(got, expected) < 1:
            models = {n: model(n) for n in INTERVALS if _runs_on(gpu, name, n)}
            best, nearest = min(models.items(), key=lambda item: float((got - item[1]).abs().nansum()))
        self._fits.append(Fit(check.op, check.real, [gpu.name], best, equal_share(got, nearest)))
        self._own_row(name)
        return Difference(
            equal_share(got, expected), relative_difference(got, expected.expand_as(got)), 0.0, time
        )
