"""Recipes: which cast each operand of a linear layer's three products gets."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any

from .backends.device import SPLIT_INTERVAL
from .common.display import Displayed
from .common.errors import require_choice
from .formats import FORMATS, FP32, Format, FormatLike, get_format
from .hardware import GPU, GPUS, TensorCore, get_gpu
from .ops.contraction import check_rotation
from .ops.delayed import Delayed
from .ops.quantizer import Quantizer
from .ops.scheme import SCHEMES, Scheme, SchemeLike, get_scheme
from .ops.tensor_core import make_plan

RECIPE_VERSION = 1
# The operands of y = x·Wᵀ, dx = dy·W and dW = dyᵀ·x. Blocks run along each product's own reduction.
OPERANDS = {"fprop": ("x", "weight"), "dgrad": ("dy", "weight"), "wgrad": ("dy", "x")}
DTYPES = ("fp32", "bf16", "fp16")


class Notice(UserWarning):
    """An explicit setting changed a preset, or changed nothing."""


@dataclass(frozen=True, init=False)
class Product:
    """One of the three products. `split_accumulator` matters on a GPU whose FP8 sums are short."""

    left: Quantizer
    right: Quantizer
    accumulate: Format
    split_accumulator: bool

    def __init__(
        self,
        left: SchemeLike | Quantizer,
        right: SchemeLike | Quantizer,
        accumulate: FormatLike = "fp32",
        split_accumulator: bool = False,
    ) -> None:
        left, right = (cast if isinstance(cast, Quantizer) else get_scheme(cast) for cast in (left, right))
        vars(self).update(
            left=left, right=right, accumulate=get_format(accumulate), split_accumulator=split_accumulator
        )
        check_rotation(*self.schemes)

    @property
    def schemes(self) -> tuple[Scheme, Scheme]:
        return self.left.scheme, self.right.scheme

    @property
    def is_repeatable(self) -> bool:
        """Whether the same operands give the same result at any step."""
        return not any(
            side.has_state or side.scheme.rounding == "stochastic" for side in (self.left, self.right)
        )

    def promote_every(self, gpu: GPU | None) -> int | None:
        if gpu is None or not self.split_accumulator:
            return None
        core = make_plan(gpu, self.schemes, self.accumulate, None).core
        return SPLIT_INTERVAL if core.sum_bits < 23 else None


@dataclass(frozen=True, repr=False)
class Recipe(Displayed):
    """How a linear layer is computed. `lab.recipe` makes one from a preset.

    Weights and biases are rounded to `param_dtype`, and a layer's inputs, outputs and gradients to
    `output_dtype`; "fp32" rounds nothing. With `cast_inputs`, the model's own floating-point inputs are
    rounded to `param_dtype` as well, except for the paths in `keep`. Convolutions follow the recipe only
    with `convolutions`.
    """

    name: str
    fprop: Product
    dgrad: Product
    wgrad: Product
    hardware: GPU | None = None
    param_dtype: Format = FP32
    output_dtype: Format = FP32
    cast_inputs: bool = False
    keep: tuple[str, ...] = ()
    convolutions: bool = field(default=False, kw_only=True)
    notices: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        vars(self).update(
            hardware=None if self.hardware is None else get_gpu(self.hardware),
            param_dtype=_dtype(self.param_dtype),
            output_dtype=_dtype(self.output_dtype),
            keep=(self.keep,) if isinstance(self.keep, str) else tuple(self.keep),
            notices=tuple(self.notices),
        )
        if not isinstance(self.convolutions, bool):
            raise TypeError(f"convolutions must be True or False, not {self.convolutions!r}.")
        if self.keep and not self.cast_inputs:
            raise ValueError("keep has no effect without cast_inputs=True.")
        for name in OPERANDS:
            product = getattr(self, name)
            if not isinstance(product, Product):
                raise TypeError(f"{name} must be a lab.Product, not {product!r}.")
            if self.hardware:
                make_plan(
                    self.hardware, product.schemes, product.accumulate, product.promote_every(self.hardware)
                )
        for _, tensor, cast in self.casts():
            if cast.has_state and cast != self.delayed(tensor):
                raise ValueError(f"{tensor} has one amax history, so its products need the same Delayed.")

    def delayed(self, tensor: str) -> Delayed | None:
        """How "x", "weight" or "dy" is scaled, if any product delays it."""
        return self.stateful.get(tensor)

    @cached_property
    def stateful(self) -> dict[str, Any]:
        """The quantizer of each tensor that has a history."""
        return {tensor: cast for _, tensor, cast in self.casts() if cast.has_state}

    @cached_property
    def amax_sources(self) -> set[tuple[str, str]]:
        """The (product, tensor) whose amaxes enter a history. x and the weight enter it only once."""
        casts = [(name, tensor) for name, tensor, cast in self.casts() if cast.has_state]
        return {(name, tensor) for name, tensor in casts if name == "fprop" or ("fprop", tensor) not in casts}

    def casts(self) -> Iterator[tuple[str, str, Quantizer]]:
        """The product, the tensor and the cast of all six operands."""
        for name, tensors in OPERANDS.items():
            yield name, tensors[0], getattr(self, name).left
            yield name, tensors[1], getattr(self, name).right

    @property
    def is_narrow(self) -> bool:
        """Whether any operand has 8 bits or fewer."""
        return any(cast.format.bits <= 8 for _, _, cast in self.casts())

    @property
    def side_multiple(self) -> int:
        """What both sides of a weight must be multiples of, for Transformer Engine and cuBLAS."""
        schemes = [scheme for name in OPERANDS for scheme in getattr(self, name).schemes]
        is_mx = any(str(scheme.scale).startswith("e8m0") for scheme in schemes)
        return 32 if is_mx else 16 if self.is_narrow else 1

    def to_json(self) -> str:
        return json.dumps({"version": RECIPE_VERSION, "recipe": _encode(self)}, indent=2)

    @staticmethod
    def from_json(text: str | bytes) -> "Recipe":
        data = json.loads(text.encode() if isinstance(text, str) else text)  # as bytes, a BOM is understood
        if not isinstance(data, dict) or data.get("version") != RECIPE_VERSION:
            raise ValueError(f"This is not a recipe of version {RECIPE_VERSION}.")
        try:
            decoded = _decode(data["recipe"])
        except (KeyError, TypeError) as error:
            raise ValueError(f"The recipe is malformed: {error}") from None
        if not isinstance(decoded, Recipe):
            raise ValueError("The recipe is malformed: it holds no Recipe.")
        return decoded

    def _title(self) -> str:
        return f"Recipe {self.name}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        for name, tensors in OPERANDS.items():
            product = getattr(self, name)
            for tensor, cast in zip(tensors, (product.left, product.right), strict=True):
                yield f"{name} {tensor}", cast.describe()
            yield f"{name} sum", str(product.accumulate) + ", split accumulator" * product.split_accumulator
        yield "hardware", str(self.hardware or "none: IEEE sums")
        yield "dtypes", f"{self.param_dtype} parameters, {self.output_dtype} outputs"
        yield (
            "inputs",
            ("cast" + f", except {', '.join(self.keep)}" * bool(self.keep))
            if self.cast_inputs
            else "not cast",
        )
        yield "convolutions", "follow the recipe" if self.convolutions else "left out"
        yield from (("notice", notice) for notice in self.notices)


def _dtype(format: FormatLike) -> Format:
    name = next((name for name in DTYPES if FORMATS[name] == get_format(format)), str(format))
    require_choice("dtype", name, DTYPES)
    return FORMATS[name]


_STORED = {cls.__name__: cls for cls in (Recipe, Product, Delayed, Scheme, Format, GPU, TensorCore)}


def _encode(value: Any) -> Any:
    if isinstance(value, Format | GPU) and value == (FORMATS | GPUS).get(value.name):
        return value.name
    if is_dataclass(value):
        # Keyword-only settings are opt-in, and are written only where they are on.
        stored = [f.name for f in fields(value) if not f.kw_only or getattr(value, f.name) != f.default]
        return {"type": type(value).__name__, **{name: _encode(getattr(value, name)) for name in stored}}
    return list(map(_encode, value)) if isinstance(value, tuple) else value


def _decode(data: Any) -> Any:
    if isinstance(data, dict):
        return _STORED[data["type"]](**{key: _decode(value) for key, value in data.items() if key != "type"})
    return tuple(map(_decode, data)) if isinstance(data, list) else data


def _preset(name: str, x: Any, weight: Any, dy: Any, split: tuple[bool, ...] = (False, True, True)) -> Recipe:
    operands = (x, weight), (dy, weight), (dy, x)
    fprop, dgrad, wgrad = (
        Product(*pair, split_accumulator=s) for pair, s in zip(operands, split, strict=True)
    )
    return Recipe(name, fprop, dgrad, wgrad)


def _plain(name: str, operands: FormatLike, dtype: Format) -> Recipe:
    return replace(
        _preset(name, operands, operands, operands, (False,) * 3), param_dtype=dtype, output_dtype=dtype
    )


def _nvfp4() -> Recipe:
    x = SCHEMES["nvfp4"]
    dy = replace(x, rounding="stochastic")
    base = _preset("nvfp4", x, replace(x, block=(16, 16)), dy, (False,) * 3)
    return replace(base, wgrad=Product(replace(dy, hadamard=True), replace(x, hadamard=True)))


_WIDE = [
    _plain(name, name, FP32 if name == "tf32" else FORMATS[name]) for name in ("fp32", "tf32", "fp16", "bf16")
]
RECIPES = {
    preset.name: preset
    for preset in (
        *_WIDE,
        _preset("fp8", Delayed("e4m3"), Delayed("e4m3"), Delayed("e5m2")),
        _preset("fp8_current", "fp8", "fp8", Scheme("e5m2")),
        _preset("fp8_rowwise", "fp8_rowwise", "fp8_rowwise", "fp8_rowwise"),
        _preset("fp8_block", "fp8_block", Scheme("e4m3", (128, 128), "pow2"), "fp8_block", (True,) * 3),
        _preset("mxfp8", "mxfp8", "mxfp8", "mxfp8"),
        _preset("mxfp4", "mxfp4", "mxfp4", "mxfp4", (False,) * 3),
        _nvfp4(),
    )
}
RecipeLike = Recipe | str


def shortest(given: Recipe) -> RecipeLike:
    """A preset's name, or else the recipe itself."""
    return given.name if given == RECIPES.get(given.name) else given


def recipe_code(given: RecipeLike) -> str:
    """Python source that gives this recipe to a `precision_lab` call."""
    short = shortest(recipe(given))
    return repr(short) if isinstance(short, str) else f"lab.Recipe.from_json({short.to_json()!r})"


def recipe(
    preset: RecipeLike, dtype: FormatLike | None = None, fp8: bool | None = None, **parts: Any
) -> Recipe:
    """A preset, resolved against explicit settings. Every other entry point resolves through this.

    `dtype` overrides the parameter and output dtypes, with a `Notice`, and keeps a low-precision recipe.
    `fp8=False` is an error under a low-precision preset and a notice under the others. `parts` replace
    fields of the `Recipe`, and `accumulate` sets that of all three products.

    >>> recipe("fp16").param_dtype.dtype, recipe("fp8", hardware="h100").dgrad.split_accumulator
    (torch.float16, True)
    """
    if not isinstance(preset, Recipe):
        preset = preset.lower() if isinstance(preset, str) else preset
        require_choice("recipe", preset, RECIPES)
    base, notices = preset if isinstance(preset, Recipe) else RECIPES[preset], []
    narrow = base.is_narrow
    if fp8 is not None and fp8 != narrow:
        way_out = (
            "Choose fp32, bf16 or fp16 to train without it"
            if narrow
            else "Choose fp8 or mxfp8 to train with it"
        )
        raise ValueError(f"FP8 cannot be turned {'off' if narrow else 'on'} under {base.name}. {way_out}.")
    if fp8 is False:
        notices.append(f"{base.name} does not use FP8, so turning it off changes nothing.")
    if dtype is not None and {dtype := _dtype(dtype)} != {base.param_dtype, base.output_dtype}:
        kept = f"; its products stay {base.name}" if narrow else ""
        notices.append(f"dtype {dtype} overrides {base.name}'s {base.param_dtype}{kept}.")
        products = (
            {} if narrow else {name: getattr(_plain("", dtype, _dtype(dtype)), name) for name in OPERANDS}
        )
        parts = {**products, "param_dtype": dtype, "output_dtype": dtype, **parts}
    if accumulate := parts.pop("accumulate", None):
        parts |= {
            name: replace(parts.get(name, getattr(base, name)), accumulate=accumulate) for name in OPERANDS
        }
    for name in parts:
        require_choice("part of a recipe", name, [*(f.name for f in fields(Recipe)[:-1]), "accumulate"])
    for notice in notices:
        warnings.warn(notice, Notice, stacklevel=2)
    return replace(base, **parts, notices=(*base.notices, *notices)) if parts or notices else base
