"""A recipe and its three products, as frozen values."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..backends.device import SPLIT_INTERVAL
from ..common.display import Displayed
from ..common.errors import require_choice, require_flag
from ..formats import FORMATS, FP32, Format, FormatLike, get_format
from ..hardware import GPU, TensorCore, get_gpu
from ..ops.attention.settings import Attention, CorePrograms
from ..ops.casts.custom import Custom, SchemeOrFunction
from ..ops.casts.delayed import Delayed, Quantizer, as_quantizer, is_narrow, is_repeatable
from ..ops.casts.scheme import Scheme
from ..ops.casts.user_function import asks_for, function_name
from ..ops.products.contraction import check_rotation, require_no_function
from ..ops.products.tensor_core import make_program
from ..ops.products.transform import Transform, require_transform
from .attention import as_attention, as_kv_cache, describe_cache
from .storage import TOO_DEEP, Encoder, Functions, decode, functions_by_name, parse_json

RECIPE_VERSION = 1
# The operands of y = x·Wᵀ, dx = dy·W and dW = dyᵀ·x. Blocks run along each product's own reduction.
OPERANDS = {"fprop": ("x", "weight"), "dgrad": ("dy", "weight"), "wgrad": ("dy", "x")}
DTYPES = ("fp32", "bf16", "fp16")


class Notice(UserWarning):
    """A warning that an explicit setting overrode a preset, or had no effect."""


@dataclass(frozen=True, init=False)
class Product:
    """The casts and the accumulator of one of a layer's three matrix products: fprop, dgrad or wgrad.

    `split_accumulator` moves partial sums to float32 at intervals. It matters only on a GPU whose FP8 sums
    keep fewer bits than float32.

    `transform(left, right)` changes both operands before they are quantised, and must leave left @ right.T as
    it was. Like a `Custom` function, it can ask for `layer` and `state`.
    """

    left: Quantizer
    right: Quantizer
    accumulate: Format
    split_accumulator: bool
    transform: Transform | None = field(default=None, kw_only=True)

    def __init__(
        self,
        left: SchemeOrFunction | Quantizer,
        right: SchemeOrFunction | Quantizer,
        accumulate: FormatLike = "fp32",
        split_accumulator: bool = False,
        *,
        transform: Transform | None = None,
    ) -> None:
        left, right = as_quantizer(left), as_quantizer(right)
        vars(self).update(
            left=left,
            right=right,
            accumulate=get_format(accumulate),
            split_accumulator=split_accumulator,
            transform=transform,
        )
        check_rotation(*self.schemes)
        require_transform(transform)
        if transform and (left.has_state or right.has_state):
            raise ValueError(
                "A tensor has one amax history for all its products, so Delayed takes no transform."
            )

    @property
    def schemes(self) -> tuple[Scheme, Scheme]:
        return self.left.scheme, self.right.scheme

    @property
    def is_repeatable(self) -> bool:
        """Whether the same operands give the same result at any step."""
        if self.transform and asks_for(self.transform, "state"):
            return False
        return is_repeatable(self.left) and is_repeatable(self.right)

    def promote_every(self, gpu: GPU | None) -> int | None:
        """Returns how many terms the GPU adds before it moves the sum to float32, or None for never."""
        if gpu is None or not self.split_accumulator:
            return None
        core = make_program(gpu, self.schemes, self.accumulate, None).core
        return SPLIT_INTERVAL if core.sum_bits < 23 else None


@dataclass(frozen=True, repr=False)
class Recipe(Displayed):
    """A description of how a linear layer is computed. `lab.recipe` makes one from a preset.

    Weights and biases are rounded to `param_dtype`, and a layer's inputs, outputs and gradients to
    `output_dtype`; "fp32" rounds nothing. With `cast_inputs`, the model's own floating-point inputs are
    rounded to `param_dtype` as well, except for the paths in `keep`. Convolutions follow the recipe only
    with `convolutions`. With `dequantized_backward`, dgrad and wgrad start from x and the weight as fprop
    quantised them. With `wide_heads`, the head and the routers stay wide unless a plan names them.
    Attention follows the recipe only with `attention`, for its products, or `kv_cache`, for its K and V.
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
    dequantized_backward: bool = field(default=False, kw_only=True)
    wide_heads: bool = field(default=False, kw_only=True)
    attention: Attention | None = field(default=None, kw_only=True)
    kv_cache: tuple[Quantizer, Quantizer] | None = field(default=None, kw_only=True)
    notices: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        vars(self).update(
            hardware=None if self.hardware is None else get_gpu(self.hardware),
            param_dtype=as_dtype(self.param_dtype),
            output_dtype=as_dtype(self.output_dtype),
            keep=(self.keep,) if isinstance(self.keep, str) else tuple(self.keep),
            notices=tuple(self.notices),
        )
        self._check_switches()
        self._check_products()
        vars(self).update(
            attention=as_attention(self.attention, self.fprop.left, self.dgrad.left),
            kv_cache=as_kv_cache(self.kv_cache),
        )
        self._check_combinations()

    def _check_switches(self) -> None:
        for switch in "convolutions", "dequantized_backward", "wide_heads":
            require_flag(switch, getattr(self, switch))
        if self.keep and not self.cast_inputs:
            raise ValueError("keep has no effect without cast_inputs=True.")

    def _check_products(self) -> None:
        for name in OPERANDS:
            product = getattr(self, name)
            if not isinstance(product, Product):
                raise TypeError(f"{name} must be a lab.Product, not {product!r}.")
            if gpu := self.gpu_for(name):
                require_no_function(product.schemes, gpu)
                # Making the program refuses a product that the GPU cannot run.
                make_program(gpu, product.schemes, product.accumulate, product.promote_every(gpu))

    def _check_combinations(self) -> None:
        if self.attention:
            self.attention.core_programs(self.hardware)  # refuses what the hardware cannot run
        if self.dequantized_backward and self.fprop.transform:
            raise ValueError(
                "dequantized_backward cannot undo the transform of fprop. Leave one of them out."
            )
        for _, tensor, cast in self.casts():
            if cast.has_state and cast != self.delayed(tensor):
                raise ValueError(f"{tensor} has one amax history, so its products need the same Delayed.")

    @property
    def is_for_inference(self) -> bool:
        """Whether it describes a deployed model, with wide heads and an unquantised backward pass."""
        return self.wide_heads and self.dgrad == self.wgrad == Product(FP32, FP32)

    def gpu_for(self, product: str) -> GPU | None:
        """Returns the GPU of this product, or None. A recipe for inference has one only for fprop."""
        if self.hardware and product != "fprop" and self.is_for_inference:
            return None
        return self.hardware

    def delayed(self, tensor: str) -> Delayed | None:
        """Returns the `Delayed` cast of "x", "weight", "dy" or a tensor of attention, or None."""
        return self.stateful.get(tensor)

    @cached_property
    def stateful(self) -> dict[str, Any]:
        """The quantizer of each tensor that has an amax history, by the tensor's name."""
        casts = [(tensor, cast) for _, tensor, cast in self.casts()]
        if self.attention:
            casts += [(self.attention.name_of_scale(tensor), cast) for tensor, cast in self.attention.casts()]
        if self.kv_cache:
            casts += zip(("cached_k", "cached_v"), self.kv_cache, strict=True)
        return {tensor: cast for tensor, cast in casts if cast.has_state}

    @cached_property
    def attention_programs(self) -> CorePrograms | None:
        """The tensor-core programs of attention's products, or None without `attention`."""
        return self.attention.core_programs(self.hardware) if self.attention else None

    @property
    def covers_attention(self) -> bool:
        return self.attention is not None or self.kv_cache is not None

    @property
    def has_narrow_attention(self) -> bool:
        is_cache_narrow = any(map(is_narrow, self.kv_cache or ()))
        return is_cache_narrow or (self.attention is not None and self.attention.is_narrow)

    @cached_property
    def amax_sources(self) -> set[tuple[str, str]]:
        """The (product, tensor) pairs whose amaxes enter a history.

        A tensor that fprop records is not recorded again in the backward pass.
        """
        casts = [(name, tensor) for name, tensor, cast in self.casts() if cast.has_state]
        return {(name, tensor) for name, tensor in casts if name == "fprop" or ("fprop", tensor) not in casts}

    def casts(self) -> Iterator[tuple[str, str, Quantizer]]:
        """Yields the product's name, the tensor's name and the cast, for each of the six operands."""
        for name, tensors in OPERANDS.items():
            yield name, tensors[0], getattr(self, name).left
            yield name, tensors[1], getattr(self, name).right

    @property
    def is_narrow(self) -> bool:
        """Whether any operand has 8 bits or fewer. A function that does not state its bits counts too."""
        return any(is_narrow(cast) for _, _, cast in self.casts())

    @cached_property
    def unquantised(self) -> "Recipe":
        """The recipe of a head or a router under `wide_heads`: the same dtypes, and no other cast."""
        products = dict.fromkeys(OPERANDS, Product(FP32, FP32))
        flags = {"wide_heads": False, "dequantized_backward": False, "attention": None, "kv_cache": None}
        return replace(self, name=f"wide under {self.name}", hardware=None, **products, **flags)  # type: ignore[arg-type]

    @property
    def side_multiple(self) -> int:
        """The number that both sides of a weight must be multiples of, in Transformer Engine and cuBLAS."""
        schemes = [scheme for name in OPERANDS for scheme in getattr(self, name).schemes]
        if any(str(scheme.scale).startswith("e8m0") for scheme in schemes):  # the MX formats
            return 32
        return 16 if self.is_narrow else 1

    def stored(self, encoder: Encoder) -> dict[str, Any]:
        """Returns the recipe and its version as data for JSON. `encoder` collects the user's functions."""
        return {"version": RECIPE_VERSION, "recipe": encoder.encode(self)}

    def to_json(self) -> str:
        """Returns the recipe as JSON. A function is written by name, and `from_json` needs it again."""
        encoder = Encoder()
        stored = self.stored(encoder)
        encoder.require_names()
        return json.dumps(stored, indent=2)

    @staticmethod
    def from_json(text: str | bytes, functions: Functions = ()) -> "Recipe":
        """Returns the recipe that `to_json` wrote. `functions` are those it names, as a list or by name."""
        return Recipe.from_stored(parse_json(text), functions)

    @staticmethod
    def from_stored(data: Any, functions: Functions) -> "Recipe":
        """Returns the recipe that `stored` gave as data. Raises `ValueError` if the data is malformed."""
        if not isinstance(data, dict) or data.get("version") != RECIPE_VERSION:
            raise ValueError(f"This is not a recipe of version {RECIPE_VERSION}.")
        named = functions_by_name(functions)
        try:
            decoded = decode(data["recipe"], _STORED_CLASSES, named)
        except (KeyError, TypeError) as error:
            raise ValueError(f"The recipe is malformed: {error}") from None
        except RecursionError:
            raise ValueError(f"The recipe is malformed: {TOO_DEEP}.") from None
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
            if product.transform:
                yield f"{name} transform", function_name(product.transform)
            split = ", split accumulator" if product.split_accumulator else ""
            yield f"{name} sum", f"{product.accumulate}{split}"
        yield "hardware", str(self.hardware or "none: IEEE sums")
        yield "dtypes", f"{self.param_dtype} parameters, {self.output_dtype} outputs"
        exceptions = f", except {', '.join(self.keep)}" if self.keep else ""
        yield "inputs", f"cast{exceptions}" if self.cast_inputs else "not cast"
        if self.dequantized_backward:
            yield "backward", "starts from x and the weight as fprop quantised them"
        if self.wide_heads:
            yield "head and routers", "left wide"
        yield "convolutions", "follow the recipe" if self.convolutions else "left out"
        if self.attention:
            yield from ((f"attention's {name}", text) for name, text in self.attention.setting_rows())
        else:
            yield "attention", "unquantised products" if self.kv_cache else "left out"
        for name, cast in zip("kv", self.kv_cache or (), strict=False):
            yield f"cached {name}", describe_cache(cast)
        yield from (("notice", notice) for notice in self.notices)


def as_dtype(format: FormatLike) -> Format:
    """Returns the format if a model can be held in it, and raises `ValueError` otherwise."""
    wanted = get_format(format)
    name = next((name for name in DTYPES if FORMATS[name] == wanted), str(format))
    require_choice("dtype", name, DTYPES)
    return FORMATS[name]


# The only classes that a recipe's JSON can name.
_STORED_CLASSES = {
    cls.__name__: cls
    for cls in (Recipe, Product, Attention, Delayed, Scheme, Custom, Format, GPU, TensorCore)
}
