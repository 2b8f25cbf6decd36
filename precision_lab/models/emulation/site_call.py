"""The three products of a site under a recipe, or of a stack's sites together: fprop, dgrad and wgrad."""

import zlib
from collections.abc import Iterable
from copy import deepcopy
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import torch

from precision_lab.core.backends.dispatch import contract
from precision_lab.core.backends.programs.request import Request
from precision_lab.core.backends.torch_cuda.product import missing_kernel
from precision_lab.core.common import torch_private
from precision_lab.core.formats import FP32
from precision_lab.core.kernels.jobs import TOTALS, CastInputs, seed_keys
from precision_lab.core.ops.casts.cast import require_float_tensor, rounded
from precision_lab.core.ops.casts.custom import Custom
from precision_lab.core.ops.casts.delayed import Delayed
from precision_lab.core.ops.casts.hadamard import experts_in_whole_runs, in_whole_runs
from precision_lab.core.ops.casts.user_function import Context, FunctionState, asks_for
from precision_lab.core.ops.products.contraction import Contraction, Factor
from precision_lab.core.ops.products.transform import transformed
from precision_lab.core.recipes import OPERANDS
from ..tracing.layers import MOST_REMEMBERED
from .recipe_plan import Cast, ProductPlan, RecipePlan, cast_sizes, format_before_cast
from .run import Run
from .scalers import Scales, Slots

Operands = tuple[torch.Tensor, torch.Tensor]


class _KeptDy(NamedTuple):
    """What dgrad leaves of its cast of dy, for a wgrad that would give the same numbers."""

    form: object
    stored: Any
    inputs: CastInputs


@lru_cache(MOST_REMEMBERED)
def _checksums(sites: tuple[str, ...], *rest: Any) -> list[int]:
    return [zlib.crc32(" ".join(map(str, (site, *rest))).encode()) for site in sites]


def _is_by_columns(x: torch.Tensor) -> bool:
    return not x.is_contiguous() and x.mT.is_contiguous()


class SiteCall:
    """One use of a site, or of the sites of a stack, whose tokens end at `ends`.

    It lives as long as autograd may need it, and keeps the delayed scales and the states of users' functions
    as fprop found them. With `overlapping`, rows of x overlap, as a convolution's do, so that dgrad gives
    partial sums.
    """

    # For stochastic rounding: how often each site had been used in this step, and whose random bits it draws.
    numbers: Iterable[int] = repeat(0)
    rank = 0

    def __init__(
        self,
        run: Run,
        sites: tuple[str, ...],
        plan: RecipePlan,
        x: torch.Tensor,
        training: bool = False,
        overlapping: bool = False,
        ends: torch.Tensor | None = None,
    ) -> None:
        self.run, self.sites, self.plan, self.recipe, self._ends = run, sites, plan, plan.recipe, ends
        self._step = run.steps - 1 if run.steps else 0
        self._tokens, self._device, self._overlapping = x.shape[-2], x.device, overlapping
        self._experts = 0 if ends is None else ends.shape[0]
        self._training, self._is_unscaled = training, training and run.starts_unscaled
        self._states: dict[str, FunctionState] = {}
        self._scales: dict[str, tuple[Scales, Slots]] = {}

    def forward(
        self, x: torch.Tensor, weight: torch.Tensor, bias: Any, dtype: torch.dtype, record: bool
    ) -> torch.Tensor:
        """Returns x·weightᵀ + bias."""
        if self.plan.delayed_in_forward and not self._scales:  # a recomputation has them already
            self._scales = self.run.scales(
                self.sites, self.plan.delayed_in_forward, self._device, self._training
            )
        if bias is not None and self.recipe.param_dtype is not FP32:
            bias = rounded(bias, self.recipe.param_dtype)
        return self._product(self.plan.fprop, x, weight, bias, dtype, record=record)[0]

    def backward(
        self, x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor, dx_dtype: Any, dweight_dtype: Any
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Returns the gradients of x and the weight, or None for one that has no dtype.

        Each is cast again from the unquantised tensors.
        """
        plan, dx, dweight, kept = self.plan, None, None, None
        if "dy" in self.recipe.stateful:
            self._scales |= self.run.scales(self.sites, ("dy",), self._device, self._training)
        if dx_dtype:
            keeps = plan.shares_dy and dweight_dtype is not None
            dx, kept = self._product(plan.dgrad, dy, weight.mT, None, dx_dtype, _is_by_columns(x), keeps)
        if dweight_dtype:
            by_columns = _is_by_columns(weight)
            dweight, _ = self._product(plan.wgrad, dy.mT, x.mT, None, dweight_dtype, by_columns, kept=kept)
        return dx, dweight

    def _product(
        self,
        product: ProductPlan,
        left: torch.Tensor,
        right: torch.Tensor,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        by_columns: bool = False,
        keeps: bool = False,
        kept: _KeptDy | None = None,
        record: bool = True,
    ) -> tuple[torch.Tensor, _KeptDy | None]:
        """Returns left·rightᵀ + bias and, with `keeps`, what wgrad can take as `kept`."""
        if product.changes_operands:
            left, right = self.operands(product, left, right)
        unpadded, ends = (left, right), self._ends
        if product.pads and ends is not None:  # only a wgrad is rotated for a whole stack
            (left, right), ends = experts_in_whole_runs(unpadded, ends)
        elif product.pads:
            left, right = in_whole_runs(left), in_whole_runs(right)
        # A program works on raw memory, so that must exist, and the key has all that it was chosen for.
        storages = map(torch.Tensor.untyped_storage, (left, right))
        if 0 in map(torch.UntypedStorage.data_ptr, storages) or True in map(torch.is_neg, (left, right)):
            left, right = require_float_tensor(left, "An operand"), require_float_tensor(right, "An operand")
        settings = dtype, by_columns, self._experts, self._is_unscaled, keeps
        key: Any = (
            (left.shape, left.stride(), left.dtype, left.device),
            (right.shape, right.stride(), right.dtype, right.device),
            (bias is None, settings, self._overlapping),
            torch_private.dispatch_modes() and type(torch_private.dispatch_mode()),
        )
        try:
            chosen = product.programs[key]
        except KeyError:
            request = Request(product.template(left, right, bias, dtype, self._overlapping), *settings)
            chosen = product.choose(request, key, self._tokens)
        if chosen is None:
            return self._by_contraction(product, unpadded, bias, dtype, record), None

        program, sizes = chosen
        kept = kept if kept and kept.form == program.left_form else None
        first = kept.inputs if kept else self._inputs(product, product.casts[0], ends)
        second = self._inputs(product, product.casts[1], ends)
        weights = (
            (self.run.weights, self.sites) if product.has_weight and self.run.caches(self.sites) else None
        )
        try:
            result, stored = program(left, right, bias, (first, second), kept and kept.stored, weights)
        except RuntimeError as error:
            if program.backend != "torch" or not missing_kernel(error):
                raise
            product.programs[key] = None
            return self._by_contraction(product, unpadded, bias, dtype, record), None
        if record:
            self._record(product, program, unpadded, sizes, (first.totals, second.totals))
        return result, _KeptDy(program.kept_form, stored, first) if keeps and program.kept_form else None

    def _inputs(self, product: ProductPlan, cast: Cast, ends: torch.Tensor | None) -> CastInputs:
        inputs = CastInputs(self.run.entries.zeros.take(self._device, self._experts or 1, TOTALS), ends)
        if cast.is_stochastic:
            inputs.keys = seed_keys(self._seeds(product, cast.tensor))
        if cast.is_delayed:
            scales, slots = self._scales[cast.tensor]
            inputs.history = scales[self._device, self._is_unscaled], slots.on_device
        return inputs

    def _seeds(self, product: ProductPlan, tensor: str) -> list[int]:
        """Returns a seed for each site, made from its name and the step, so that a resumed run repeats."""
        moment = (self._step << 32) + (self.run.seed << 96)
        uses = zip(_checksums(self.sites, product.name, tensor, self.rank), self.numbers, strict=False)
        return [moment + checksum + (number << 64) for checksum, number in uses]

    def _record(self, product: ProductPlan, source: Any, operands: Operands, sizes: Any, totals: Any) -> None:
        """Adds the statistics of a product's two casts to the run, and their amaxes to its histories.

        `source` is the program, or the `Computed` result.
        """
        run, sites = self.run, self.sites
        if source.why_emulated and source.why_emulated not in run.why_emulated:
            run.why_emulated[source.why_emulated] = sites[0]
        for cast, x, size, rows in zip(product.casts, operands, sizes, totals, strict=True):
            labels = run.entries.labels(sites, product.name, cast.tensor, source.backend)
            run.entries.add(self._step, labels, size, rows, self._ends)
            if cast.enters_history:
                run.scalers.record(self._scales[cast.tensor][1], rows, self._training)
            # The other casts repeat tensors of the forward pass.
            if run.capture and (product.name == "fprop" or cast.tensor == "dy") and run.captures(sites[0]):
                run.keep(sites[0], cast.tensor, x.mT if product.name == "wgrad" else x)

    # The operands, and the products that no program computes. Only rounding is ever done for a whole stack.

    def operands(self, product: ProductPlan, left: torch.Tensor, right: torch.Tensor) -> Operands:
        """Returns the two tensors that the product's casts are given."""
        if product.dequantizes:
            right = self._as_fprop_stored(product.casts[1].tensor, right.mT).mT
        if product.settings.transform:
            left, right = self.transformed(product, left, right)
        left, held = rounded(left, product.casts[0].held), product.casts[1].held
        if self._experts and _is_by_columns(right):  # it keeps its layout, which sets the order of the sums
            return left, rounded(right.mT, held).mT
        return left, rounded(right, held)

    def transformed(self, product: ProductPlan, left: torch.Tensor, right: torch.Tensor) -> Operands:
        """Returns the operands after the product's transform, such as a rotation."""
        transform = product.settings.transform
        left, right = (
            rounded(x, format_before_cast(self.recipe, cast.tensor))
            for x, cast in zip((left, right), product.casts, strict=True)
        )
        return transformed(transform, left, right, self._context(transform, product.name, "transform"))

    def _as_fprop_stored(self, tensor: str, x: torch.Tensor) -> torch.Tensor:
        """Returns x cast again as fprop cast it, with the same scales, state and random bits."""
        cast = self.plan.fprop.casts[OPERANDS["fprop"].index(tensor)]
        return self._factor(self.plan.fprop, cast, rounded(x, cast.held)).quantized.restored.to(x.dtype)

    def _context(self, function: Any, product: str, role: str) -> Context:
        """Returns the context for a user's function. `role` is "x", "weight", "dy" or "transform".

        Its state is the run's own dict. A repeated fprop gets a copy of the state that the first one found.
        """
        [site] = self.sites
        if not asks_for(function, "state"):
            return Context(site)
        if product == "fprop" and role in self._states:
            return Context(site, deepcopy(self._states[role]))
        state = self.run.function_states.setdefault((site, product, role), {})
        if product == "fprop":
            self._states[role] = deepcopy(state)
        return Context(site, state)

    def _factor(self, product: ProductPlan, cast: Cast, x: torch.Tensor) -> Factor:
        """Returns x as a factor of the product, with the scaling and the seed that its cast takes."""
        quantizer, scheme, x = cast.quantizer, cast.quantizer.scheme, x.detach()
        if isinstance(scheme, Custom):
            context = self._context(scheme.function, product.name, cast.tensor)
            return Factor(x, scheme, scheme.rule, context=context)
        if isinstance(quantizer, Delayed):
            if cast.tensor not in self._scales:  # a product that is replayed alone has no history
                return Factor(x, *quantizer.scaling_from(x))
            scales, slots = self._scales[cast.tensor]
            return Factor(x, *quantizer.scaling_at(scales.on_host(slots, self._is_unscaled), x))
        has_seed = cast.is_stochastic and product.backend != "te"
        return Factor(x, scheme, scheme.rule, self._seeds(product, cast.tensor)[0] if has_seed else None)

    def contraction(
        self,
        product: ProductPlan,
        left: torch.Tensor,
        right: torch.Tensor,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Contraction:
        """Returns the product of two `operands` in the form that every backend takes."""
        if product.pads:
            left, right = in_whole_runs(left), in_whole_runs(right)
        first, second = (
            self._factor(product, product.casts[0], left),
            self._factor(product, product.casts[1], right),
        )
        return product.contraction(first, second, bias, dtype, self._overlapping)

    def _by_contraction(
        self, product: ProductPlan, operands: Operands, bias: Any, dtype: torch.dtype, record: bool
    ) -> torch.Tensor:
        computed = contract(self.contraction(product, *operands, bias, dtype), product.backend)
        if record:
            totals = [quantized._summary() for quantized in computed.contraction.quantized]
            self._record(product, computed, operands, cast_sizes(computed.contraction, self._tokens), totals)
        return computed.output.to(dtype).contiguous().detach()
