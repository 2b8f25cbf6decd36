"""How the error of one head of attention grows with the length of its context."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
import torch

from precision_lab.core.backends.torch_cuda.attention import KERNELS, torch_attention
from precision_lab.core.common.errors import Unsupported, require_choice, require_integer
from precision_lab.core.formats import FP32, Format, FormatLike, get_format
from precision_lab.core.hardware import GPUS
from precision_lab.core.kernels.mps import in_float64
from precision_lab.core.ops.attention.arguments import as_arguments
from precision_lab.core.ops.attention.attention import AttentionResult, attention
from precision_lab.core.ops.attention.settings import FORWARD, NO_CAST, Attention, get_attention
from precision_lab.core.ops.casts.custom import Custom
from precision_lab.core.ops.casts.delayed import Quantizer
from precision_lab.core.ops.casts.quantize import Quantized
from precision_lab.core.ops.casts.scheme import Scheme
from precision_lab.core.ops.casts.stats import norm, relative
from precision_lab.core.recipes import Recipe, recipe
from precision_lab.models.emulation.attention_call import UNQUANTISED, AttentionCall

QUERIES, SHORTEST = 16, 32
# In the order in which they take effect.
CAUSES = "cache_error", "qk_error", "v_error", "p_error", "accumulation_error", "output_error"
IEEE_SUMS: dict[str, Any] = {"hardware": None, "promote_every": None}

Settings = dict[str, Any]


def attention_settings(recipe: Recipe, layer: str = "") -> Settings:
    """Returns a recipe's forward pass as settings for `AttentionStudy`. Delayed scaling becomes current."""

    def in_layer(cast: Quantizer) -> Quantizer:
        return cast.in_layer(layer) if isinstance(cast, Custom) else cast

    original = recipe.attention or UNQUANTISED
    casts: dict[str, Any] = {
        name: Scheme(cast.scheme.format) if cast.has_state else in_layer(cast)
        for name, cast in original.casts()
    }
    if original.out == NO_CAST and recipe.output_dtype != FP32:
        casts["out"] = recipe.output_dtype
    return {
        "inputs": replace(original, **casts, smooth_k=False, promote_every=None),
        "smooth_k": original.smooth_k,
        "hardware": recipe.hardware if recipe.attention else None,
        "promote_every": original.promote_every,
        "kv_cache": tuple(map(in_layer, recipe.kv_cache)) if recipe.kv_cache else None,
    }


def _cache_key(settings: Settings) -> frozenset[tuple[str, Any]]:
    given = {name: tuple(x) if isinstance(x, list) else x for name, x in settings.items() if x is not None}
    return frozenset(given.items())


def _seeded(settings: Settings) -> Settings:
    """Returns the settings with a seed if any cast is stochastic, so that every pass rounds alike."""
    casts = get_attention(settings.get("inputs", "bf16"))
    is_random = any(getattr(casts, name).scheme.rounding == "stochastic" for name in FORWARD)
    return {"seed": 0} | settings if is_random else settings


class _HeadOutput(NamedTuple):
    accumulator: torch.Tensor
    output: torch.Tensor


class AttentionStudy:
    """A study of one head's last 16 queries, each of which sees every key. Shapes are as for `attention`.

    `head` counts through the query heads of the whole batch. A context that is shorter than k is its latest
    keys. A longer one repeats them: a whole number of repeats leaves the exact result as it is, so only the
    length of the sum changes. The scales come from this one head. No mask or bias is applied, and the scores
    are divided by √(head size): for a model with another factor, multiply q by the ratio of the two.

    `settings` are those of `attention`, and `kv_cache` as in a recipe. `keys` is the longest context, and by
    default that of k. The study keeps a copy of the head, and remembers the small results of its passes.
    """

    def __init__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, head: int = 0) -> None:
        arguments = as_arguments(q, k, v)
        if not all(x.numel() for x in (q, k, v)):
            raise ValueError("q, k and v must not be empty.")
        batch, key_heads, group = arguments.q.shape[:3]  # `group` query heads share each head of keys
        head = require_integer("head", head, 0, batch * key_heads * group - 1)
        key_head, member = divmod(head, group)
        index = divmod(key_head, key_heads)
        parts = arguments.q[index][member, -QUERIES:], arguments.k[index][0], arguments.v[index][0]
        self.q, self.k, self.v = (
            x.detach().float() if x.itemsize == 1 else x.detach().clone() for x in parts
        )
        for name in "qkv":
            if not getattr(self, name).isfinite().all():
                raise ValueError(
                    f"This head's {name} has NaN or infinite values, so no error can be measured."
                )
        self._exact: dict[int, torch.Tensor] = {}
        self._outcomes: dict[Any, _HeadOutput] = {}
        self._cast_stages: dict[Any, list[torch.Tensor]] = {}
        self._errors_without: dict[Any, float] = {}
        self._real_kernel_errors: dict[Any, float] = {}
        self._refused: set[Any] = set()
        self._latest: tuple[Any, AttentionResult] | None = None  # it is large, so only one is kept

    def has_same_head(self, other: "AttentionStudy") -> bool:
        return all(torch.equal(getattr(self, name), getattr(other, name)) for name in "qkv")

    def lengths(self, keys: int | None = None) -> list[int]:
        """Returns the context lengths to measure, up to `keys`: 32, 128, 512, ..., k's length and `keys`."""
        own = len(self.k)
        keys = own if keys is None else require_integer("keys", keys, 1)
        steps = (SHORTEST * 4**step for step in range(keys.bit_length() // 2))
        return sorted({length for length in (*steps, own, keys) if length <= keys})

    def _context(self, length: int, kv_cache: Any = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the last `length` keys and values as the cache holds them, repeated if need be."""
        k, v = self.k, self.v
        if kv_cache is not None:
            call = AttentionCall("", recipe("fp32", kv_cache=kv_cache))
            k, v = call.cached("k", k), call.cached("v", v)
        repeats = math.ceil(length / len(k))
        if repeats > 1:
            k, v = k.repeat(repeats, 1), v.repeat(repeats, 1)
        return k[-length:], v[-length:]

    def _run(self, length: int, settings: Settings) -> AttentionResult:
        key = length, _cache_key(settings)
        if self._latest is None or self._latest[0] != key:
            given = _seeded({name: x for name, x in settings.items() if name != "kv_cache"})
            result = attention(
                self.q, *self._context(length, settings.get("kv_cache")), **given, backend="emulated"
            )
            self._latest = key, result
            self._outcomes[key] = _HeadOutput(result.accumulator, result.output)
        return self._latest[1]

    def _run_with_these_casts(self, length: int, settings: Settings) -> AttentionResult:
        """Returns a run with the casts of `settings`, whose sums may be any GPU's.

        No GPU changes what the casts alone do, so the latest run can often serve.
        """
        if self._latest:
            (latest_length, given), result = self._latest
            has_same_casts = _cache_key(dict(given) | IEEE_SUMS) == _cache_key(settings | IEEE_SUMS)
            if latest_length == length and has_same_casts:
                return result
        return self._run(length, settings)

    def _outcome(self, length: int, settings: Settings) -> _HeadOutput:
        key = length, _cache_key(settings)
        if key not in self._outcomes:
            self._run(length, settings)
        return self._outcomes[key]

    def _exact_result(self, length: int) -> torch.Tensor:
        if length not in self._exact:
            q, k, v = map(in_float64, (self.q, *self._context(length)))
            self._exact[length] = ((q @ k.T / q.shape[1] ** 0.5).softmax(-1) @ v).flatten()
        return self._exact[length]

    def _error(self, length: int, result: torch.Tensor) -> float:
        exact = self._exact_result(length)
        return relative(norm(in_float64(result).flatten() - exact), norm(exact))

    def _causes(self, length: int, settings: Settings) -> dict[str, float]:
        """Returns the row of `errors` for one length."""
        outcome = self._outcome(length, settings)
        key, exact = (length, _cache_key(settings | IEEE_SUMS)), self._exact_result(length)
        if key not in self._cast_stages:
            result = self._run_with_these_casts(length, settings)
            if settings.get("kv_cache") is None:
                result.exact = exact.view(result.values.shape)
            self._cast_stages[key] = result.stages()[:-2]  # the last two depend on the GPU
        stages = [in_float64(x).flatten() for x in (exact, *self._cast_stages[key], *outcome)]
        errors = {"rel_error": self._error(length, outcome.output)}
        for cause, before, after in zip(CAUSES, stages, stages[1:], strict=False):
            errors[cause] = relative(norm((after - before)[before.isfinite()]), norm(exact))
        return errors

    def rel_error(self, keys: int | None = None, **settings: Any) -> float:
        """Returns the relative error against float64, at the one length `keys`."""
        length = self.lengths(keys)[-1]
        return self._error(length, self._outcome(length, settings).output)

    def errors(self, keys: int | None = None, **settings: Any) -> pd.DataFrame:
        """Returns `rel_error` and its causes at each length. Only a `kv_cache` adds `cache_error`."""
        table = pd.DataFrame.from_dict(
            {length: self._causes(length, settings) for length in self.lengths(keys)}, orient="index"
        ).rename_axis("keys")
        return table.drop(columns="cache_error") if settings.get("kv_cache") is None else table

    def can_run(self, **settings: Any) -> bool:
        """Returns whether the `hardware` of these settings has tensor cores for them."""
        if _cache_key(settings) not in self._refused:
            try:
                self._outcome(self.lengths()[0], settings)
            except Unsupported:
                self._refused.add(_cache_key(settings))
        return _cache_key(settings) not in self._refused

    def compare_gpus(self, keys: int | None = None, **settings: Any) -> pd.DataFrame:
        """Returns `rel_error` at each length, with a column for IEEE sums and each GPU that can run this.

        A `GPU` of your own in `hardware` gets a column too.
        """
        gpus = dict(GPUS)
        if (own := settings.get("hardware")) is not None and not isinstance(own, str):
            gpus[own.name] = own
        columns = {"IEEE": settings | IEEE_SUMS}
        for name, gpu in gpus.items():
            on_gpu = settings | {"hardware": name if GPUS.get(name) == gpu else gpu}
            if self.can_run(**on_gpu):
                columns[name] = on_gpu
        lengths = pd.Index(self.lengths(keys), name="keys")
        errors = {
            name: [self.rel_error(length, **on_gpu) for length in lengths] for name, on_gpu in columns.items()
        }
        return pd.DataFrame(errors, lengths)

    def error_without(self, cause: str, keys: int | None = None, **settings: Any) -> float:
        """Returns `rel_error` with IEEE sums, and without the cast behind the column `cause` of `errors`."""
        require_choice("cause", cause, CAUSES)
        length, settings = self.lengths(keys)[-1], settings | IEEE_SUMS
        if cause == "cache_error":
            return self.rel_error(length, **settings | {"kv_cache": None})
        if cause == "accumulation_error":
            return self.rel_error(length, **settings)
        if cause == "output_error":
            return self._error(length, self._outcome(length, settings).accumulator)
        key = cause, length, _cache_key(settings)
        if key not in self._errors_without:
            self._errors_without[key] = self._error(length, self._result_without(cause, length, settings))
        return self._errors_without[key]

    def _result_without(self, cause: str, length: int, settings: Settings) -> torch.Tensor:
        """Returns the head's output when Q and K, V, or P is left uncast."""
        result = self._run_with_these_casts(length, settings)
        # The others go in as they were stored, since a scale that they share would change without it.
        q, k, transposed_v = (stored.values[0, 0, 0] for stored in result.stored_inputs)
        uncast_k, uncast_v = self._context(length, settings.get("kv_cache"))
        if cause == "qk_error":
            q, k = self.q, uncast_k
        v = uncast_v if cause == "v_error" else transposed_v.mT
        casts = result.settings
        p = NO_CAST if cause == "p_error" else casts.p
        order: dict[str, Any] = {name: getattr(casts, name) for name in ("normalize_p", "tile", "kernel")}
        remaining = Attention("fp32", p=p, out=casts.out, **order)
        return attention(q, k, v, **_seeded({"inputs": remaining}), backend="emulated").values

    def probabilities(self, keys: int | None = None, **settings: Any) -> Quantized | None:
        """Returns P as it is cast with IEEE sums, or None if it is not cast."""
        return next(self._run(self.lengths(keys)[-1], settings | IEEE_SUMS).probabilities(), None)

    def _real_kernel_error(self, kernel: str, format: Format, length: int) -> float:
        key = kernel, format, length
        if key not in self._real_kernel_errors:
            q, k, v = (x[None, None] for x in (self.q, *self._context(length)))
            self._real_kernel_errors[key] = self._error(length, torch_attention(q, k, v, kernel, format))
        return self._real_kernel_errors[key]

    def real_kernels(self, keys: int | None = None, format: FormatLike = "bf16") -> pd.DataFrame:
        """Returns `rel_error` at each length, for each fused kernel of torch that takes this head on its GPU.

        `attrs["refusals"]` says why the others do not.
        """
        format, lengths = get_format(format), pd.Index(self.lengths(keys), name="keys")
        columns, refusals = {}, {}
        for kernel in KERNELS:
            try:
                columns[kernel] = [self._real_kernel_error(kernel, format, length) for length in lengths]
            except Unsupported as reason:
                refusals[kernel] = str(reason)
        table = pd.DataFrame(columns, lengths)
        table.attrs |= {"format": format.name, "refusals": refusals}
        return table
