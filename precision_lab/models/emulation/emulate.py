"""A recipe applied to a model's products, forward and backward, for the length of a `with` block."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from torch import nn

from precision_lab.core.backends import device
from precision_lab.core.backends.programs.cpu import FEW_TOKENS
from precision_lab.core.common.display import Displayed, counted, percent
from precision_lab.core.common.errors import Unsupported
from precision_lab.core.common.trees import map_tensors
from precision_lab.core.kernels.allocation import keep_recycling
from precision_lab.core.ops.attention.settings import WHY_P_CLIPS
from precision_lab.core.ops.casts.cast import is_audited, rounded
from precision_lab.core.ops.casts.inputs import cast_inputs
from precision_lab.core.ops.matmul import has_bfloat16_cores
from precision_lab.core.recipes import Recipe
from ..tracing.attention.attending import Attending
from ..tracing.coverage import Coverage
from ..tracing.layers import MOST_REMEMBERED, Layers, is_attention
from ..tracing.lowering.lowered import Lowered, SitePart
from ..tracing.origins import Origin
from ..tracing.shards import stream_of
from ..tracing.tracer import Tracer
from .attention_call import RecordedCall
from .plan import Plan, PlanLike
from .product import Call, EachExpert, RecipeProduct, apply_recipe_product
from .recipe_plan import RecipePlan
from .run import Run
from .site_call import SiteCall
from .unreached import require_no_latent_cache, require_no_te_layers, require_reachable, require_reached

if TYPE_CHECKING:
    import pandas

NO_KERNEL = "attention under a recipe has no real kernel here"
_emulated: WeakSet[nn.Module] = WeakSet()


def _cannot_repeat(site: str, recipe: Recipe) -> Unsupported:
    return Unsupported(
        f"{site!r} is recomputed by a kind of checkpointing that cannot repeat the scales and random bits of "
        f"{recipe.name}. Use torch.utils.checkpoint."
    )


class _InputCast:
    """A pre-hook that rounds the values and keeps the dtypes, since the model itself is not converted."""

    def __init__(self, recipe: Recipe | None = None) -> None:
        self._recipe = recipe

    def __call__(self, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self._recipe is None:
            return None
        tree, leaves = cast_inputs(
            {"args": args, "kwargs": kwargs}, self._recipe.param_dtype, self._recipe.keep
        )
        dtypes = iter(leaf.before for leaf in leaves)
        tree = map_tensors(tree, lambda x, _: x.to(next(dtypes)))
        return tree["args"], tree["kwargs"]

    def __reduce__(self) -> tuple[Any, ...]:
        return _InputCast, ()  # a copy of the model is a plain model


class Emulation(Run, Displayed):
    """A run that applies its plan to the model. `emulate` returns it.

    It can be entered again, and keeps its scales and statistics.
    """

    def __init__(self, model: nn.Module, plan: PlanLike, **settings: Any) -> None:
        super().__init__(Layers(model), plan, **settings)
        require_no_te_layers(self.layers)
        require_no_latent_cache(self.plan, self.layers)
        require_reachable(self.plan, self.layers)
        self.work = Coverage()
        self._start_tracer()
        self._undo = ExitStack()
        self._recycler = keep_recycling()  # buffers are recycled for as long as this is held
        self.reached_all = False  # whether every glob of the plan has reached a product

    def _start_tracer(self) -> None:
        self._recipe_plans: dict[int, RecipePlan] = {}
        self._plans = lru_cache(MOST_REMEMBERED)(self._plan_of)
        self._tracer = Tracer(self.layers, self, self.work)

    def __enter__(self) -> "Emulation":
        modules = set(self.layers.model.modules())
        if modules != self.layers.name_of.keys():  # the model has been edited since
            self.layers = Layers(self.layers.model)
            self.plan = Plan(self.plan.recipes, self.layers)
            self._start_tracer()
        if any(module in _emulated for module in modules):  # iterating the set would race with other threads
            raise RuntimeError("This model is already being emulated. Give one emulate a plan instead.")
        with ExitStack() as undo:
            _emulated.update(modules)
            undo.callback(_emulated.difference_update, modules)
            undo.enter_context(self._tracer.active())
            self._undo = undo.pop_all()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._undo.close()
        if error is None and not self.reached_all:
            self.reached_all = require_reached(self.plan, self.layers, self.work)

    # The tracer's `Handler`

    def install(self, undo: ExitStack) -> None:
        if (root := self.plan[""]) and root.cast_inputs:
            hook = self.layers.model.register_forward_pre_hook(_InputCast(root), with_kwargs=True)
            undo.callback(hook.remove)

    def takes(self, site: str, convolution: bool) -> bool:
        return self.plan.recipe_for(site, convolution) is not None

    def _plan_of(self, sites: tuple[str, ...]) -> RecipePlan | None:
        """Returns what has been decided about the sites' recipe, or None unless they share one."""
        recipe, *others = (self.plan[site] for site in sites)
        if recipe is None or any(other is not recipe and other != recipe for other in others):
            return None
        # A recipe may hold a user's function that cannot be hashed. The plan keeps it alive.
        return self._recipe_plans.get(id(recipe)) or self._recipe_plans.setdefault(
            id(recipe), RecipePlan(recipe, self.backend)
        )

    def prepare(self, product: Lowered, origin: Origin, training: bool, recomputed: bool) -> Call:
        if origin.fused and origin.axis is None and len({self.plan[layer] for layer in origin.fused}) > 1:
            raise ValueError(
                f"{', '.join(origin.fused)} are multiplied as one matrix, so they need one recipe."
            )
        self.device, plan = product.x.device, self._plans(product.sites)
        if plan and (product.ends is None or self._takes_stack(product, plan)):
            overlapping = product.unfolded_from is not None
            call = SiteCall(self, product.sites, plan, product.x, training, overlapping, product.ends)
            if not recomputed and not plan.is_stochastic:
                return call
            return self._seeded(call, product, None if recomputed else self.count_uses(product.sites))
        calls: list[tuple[SitePart, SiteCall | None]] = []
        numbers = None if recomputed else self.count_uses(product.sites)  # an idle expert's use counts too
        for part in product.parts:
            if plan := self._plans((part.site,)):
                call = SiteCall(self, (part.site,), plan, product.x[part.rows], training)
                calls.append((part, self._seeded(call, product, numbers and [numbers[part.matrix or 0]])))
            else:
                calls.append((part, None))
        return EachExpert(self, calls)

    def _takes_stack(self, product: Lowered, plan: RecipePlan) -> bool:
        """Returns whether the experts, which have one recipe, can share their casts and their products."""
        if (self.capture and any(map(self.captures, product.sites))) or is_audited():
            return False
        # On the CPU, a wgrad with so few rows is added in an order of its own.
        is_thin = product.x.is_cpu and product.weight.shape[1] <= FEW_TOKENS
        return not is_thin and plan.takes_stack(product.x, product.weight)

    def _seeded(self, call: SiteCall, product: Lowered, numbers: list[int] | None) -> SiteCall:
        """Returns the call with what its random bits depend on. A recomputation has no `numbers`."""
        if numbers is None and not call.recipe.fprop.is_repeatable:
            raise _cannot_repeat(call.sites[0], call.recipe)
        call.numbers, call.rank = numbers or call.numbers, stream_of(product.weight)
        return call

    def multiply(self, product: Lowered, call: Call, recomputed: bool) -> torch.Tensor:
        source = product.unfolded_from
        if source is not None and source.requires_grad and isinstance(call, SiteCall):
            source.register_hook(partial(rounded, format=call.recipe.output_dtype))
        if torch.is_grad_enabled():
            return apply_recipe_product(product.x, product.weight, product.bias, call, not recomputed)
        return RecipeProduct.forward(None, product.x, product.weight, product.bias, call, not recomputed)

    @property
    def follows_attention(self) -> bool:
        return self.plan.covers_attention

    def takes_attention(self, site: str) -> bool:
        return self.plan.recipe_for_attention(site) is not None

    def prepare_attention(
        self, site: str, attending: Attending, training: bool, recomputed: bool
    ) -> RecordedCall:
        recipe, self.device = self.plan[site], attending.q.device
        assert recipe
        if self.backend in ("torch", "te"):
            raise Unsupported(f"backend={self.backend!r} cannot run {site!r}: {NO_KERNEL}. Use 'auto'.")
        in_bfloat16 = False
        if self.backend == "auto" and device.on_cuda(attending.q) and recipe.hardware is None:
            in_bfloat16 = has_bfloat16_cores(self.device)
            how = "; bf16 tensor cores multiply what is exact in bf16" if in_bfloat16 else ""
            self.why_emulated.setdefault(NO_KERNEL + how, site)
        if recomputed and recipe.attention and not recipe.attention.is_repeatable:
            raise _cannot_repeat(site, recipe)
        if self.capture and self.captures(site) and not recomputed:
            for name, x in zip("qkv", attending.inputs, strict=True):
                self.keep(site, name, x.detach().flatten(1, 2))
        number = 0 if recomputed else self.count_uses((site,))[0]
        call = RecordedCall(self, site, recipe, number, training)
        call.in_bfloat16 = in_bfloat16
        return call

    def attend(self, attending: Attending, call: RecordedCall) -> torch.Tensor:
        return attending.compute(call, *attending.inputs)

    # Results

    @property
    def coverage(self) -> float:
        """The share of the forward passes' matrix FLOPs that ran under a recipe."""
        return self.work.share

    @property
    def uncovered(self) -> list[tuple[str, str]]:
        """The (layer, op) of each matrix product that ran in the model's own precision."""
        return list(self.work.left_out)

    def flops(self) -> "pandas.DataFrame":
        """Returns the FLOPs of each layer and op, their share of the whole, and whether they were covered."""
        return self.work.table()

    def clipping_of_p(self) -> str:
        """Returns a sentence on where clipping P cost more than rounding in the last step, or ""."""
        clipped = [
            row
            for row in self.rows(first_step=max(self.steps - 1, 0))
            if row["tensor"] == "p" and row["clipped_error"] > row["rounded_error"]
            if (recipe := self.plan[row["layer"]]) and recipe.attention and recipe.attention.can_clip_p
        ]
        if not clipped:
            return ""
        worst = max(clipped, key=lambda row: row["clipped_error"])
        return (
            f"P is clipped in {counted(len(clipped), 'attention')}, and {percent(worst['clipped_error'])} "
            f"off in {worst['layer']}: {WHY_P_CLIPS}."
        )

    def _title(self) -> str:
        entries = [f"{glob} as {recipe.name}" for glob, recipe in self.plan.recipes.items()]
        others = f" and {len(entries) - 4} more" if len(entries) > 4 else ""
        return f"Emulation of {', '.join(entries[:4])}{others}; steps: {self.steps}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield from self.work.rows()
        for why, site in self.why_emulated.items():
            yield "emulated", f"{site or 'the model'} and its like, because {why}"
        last_rows = self.rows(first_step=max(self.steps - 1, 0))
        sites = {row["layer"] for row in last_rows}
        experts = len([site for site in sites if self.layers.stack_of(site) != site])
        attentions = len([site for site in sites if is_attention(site)])
        counts = (
            (len(sites) - experts - attentions, "layer", "layers"),
            (experts, "expert's matrix", "matrices of experts"),
            (attentions, "attention", "attentions"),
        )
        phrases = [counted(*count) for count in counts if count[0]]
        yield "last step", " and ".join(phrases) or "no layer"
        for row in sorted(last_rows, key=lambda row: -row["rel_error"])[:3]:
            if row["rel_error"]:
                where = f"{row['tensor']} in {row['product']} of {row['layer'] or 'the model'}"
                yield "largest error", f"{percent(row['rel_error'])}: {where}"
        if clipping := self.clipping_of_p():
            yield "clipping", clipping


def emulate(
    model: nn.Module,
    recipe: PlanLike,
    backend: str = "auto",
    group: Any = None,
    seed: int = 0,
    capture: Iterable[str] = (),
    capture_mb: float = 256,
    table_mb: float = 64,
    cache_mb: float = 512,
) -> Emulation:
    """Returns a context in which the model's products with a weight follow a recipe or a plan.

    A plan is a mapping of {glob: recipe}.

    It covers linear layers in any spelling and each expert of a stack, and attention if the recipe asks for
    that. It leaves the model as it was. `coverage` is the share of the FLOPs that it reached. Each call of
    the model is a step. `group` is the process group over which delayed scaling reduces its amaxes.

    The latest x, weight and dy of the layers that match `capture` are kept in `captured`, up to `capture_mb`
    megabytes. When the statistics pass `table_mb` megabytes, the older steps are merged into step −1.
    On the CPU, up to `cache_mb` megabytes hold the scales of weights, which serve until a weight changes.

    >>> layer = nn.Linear(32, 32)
    >>> with emulate(layer, "mxfp8") as run:
    ...     layer(torch.ones(4, 32, requires_grad=True)).sum().backward()
    >>> run.coverage, run.table().tensor.tolist()
    (1.0, ['x', 'weight', 'dy', 'weight', 'dy', 'x'])
    """
    limits = {"capture": capture, "capture_mb": capture_mb, "table_mb": table_mb, "cache_mb": cache_mb}
    return Emulation(model, recipe, backend=backend, group=group, seed=seed, **limits)
