"""Transformer Engine's delayed scaling: this step's scale comes from earlier steps' amax."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import numpy as np
import torch

from ...common.display import Displayed
from ...common.errors import require_choice, require_integer
from ...formats import Format, FormatLike
from ...kernels import ScaleRule
from ...kernels.maths.arithmetic import DELAYED, FIXED, FLOAT32_MAX, FLOAT32_MIN_NORMAL, INF
from .custom import Custom, SchemeOrFunction, as_scheme, element_bits
from .quantize import Quantized, quantize_by_rule
from .scheme import Scheme, reciprocal
from .user_function import asks_for

ALGORITHMS = ("max", "most_recent")
STATE_VERSION = 1
Scaling = tuple[Scheme, ScaleRule]  # all that one call of the quantising kernel needs


@lru_cache(maxsize=1 << 12)  # a large mixture of experts has thousands of scales, which seldom change
def _fixed_scaling(format: Format, encode_scale: float) -> Scaling:
    rule = ScaleRule(FIXED, reciprocal(encode_scale), encode_scale)
    return Scheme(format, scale=rule.factor, saturate=True), rule


def advanced(history: Any, encodes: Any, settings: "Delayed | DelayedScaler", xp: Any) -> tuple[Any, Any]:
    """Returns the histories and the encode scales of several tensors after the end of a step.

    Each has a row of `history`. `xp` is NumPy or torch, whichever holds them.
    """
    current = history[:, 0]
    amax = xp.asarray(xp.amax(history, 1) if settings.algo == "max" else current, dtype=xp.float64)
    rolled = xp.roll(history, -1, 1)
    rolled[:, 0] = 0
    # A float64 quotient of float32 numbers rounds to float32 as the exact one does.
    quotients = xp.full_like(amax, settings.format.max * 2.0**-settings.margin) / xp.where(amax > 0, amax, 1)
    scales = xp.asarray(xp.clip(quotients, FLOAT32_MIN_NORMAL, FLOAT32_MAX), dtype=xp.float32)
    has_ended = current != 0
    return xp.where(has_ended[:, None], rolled, history), xp.where(has_ended & (amax < INF), scales, encodes)


def has_history(history: Any, encodes: Any) -> Any:
    """Returns, for each tensor, whether a step has ended with an amax to take its scale from."""
    return (encodes != 1) | history[:, 1:].any(1)


class DelayedScaler(Displayed):
    """The scale and amax history of one tensor, updated as Transformer Engine's fused kernel does.

    `encode_scale` starts at 1, so the first step is unscaled. `amax_history[0]` collects the current step,
    and the newest finished step is last.

    >>> scaler = DelayedScaler("e4m3", history=4)
    >>> q = scaler.quantize(torch.tensor([2.0, -4.0]))
    >>> scaler.update()
    >>> scaler.encode_scale, scaler.amax_history.tolist()
    (112.0, [0.0, 0.0, 0.0, 4.0])
    """

    def __init__(
        self, format: FormatLike = "e4m3", history: int = 1024, algo: str = "max", margin: int = 0
    ) -> None:
        require_choice("algo", algo, ALGORITHMS)
        self.format, self.algo = Scheme(format).format, algo
        self.margin = require_integer("margin", margin, -64, 64)
        self.encode_scale = 1.0
        self._history = np.zeros(require_integer("history", history, 1), np.float32)

    @property
    def amax_history(self) -> torch.Tensor:
        return torch.tensor(self._history)

    def quantize(self, x: torch.Tensor) -> Quantized:
        """Returns x cast with the current scale, saturating. Its amax is recorded for the next `update`."""
        return self.copy_in(x, record_amax=True)

    def copy_in(self, weights: torch.Tensor, record_amax: bool = True) -> Quantized:
        """Returns what an FP8 parameter holds after `copy_(weights)`: the new values under the old scale.

        Transformer Engine records the new values' amax. With `record_amax=False` it is left out, so the next
        scale also comes from the old weights.
        """
        q = quantize_by_rule(weights, self.scheme, self.rule, None)
        if record_amax:
            self.record_amax(q.stats.amax)
        return q

    @property
    def rule(self) -> ScaleRule:
        return _fixed_scaling(self.format, self.encode_scale)[1]

    @property
    def scheme(self) -> Scheme:
        """The fixed scale of this step."""
        return _fixed_scaling(self.format, self.encode_scale)[0]

    def record_amax(self, amax: float) -> None:
        if amax > self._history.item(0):
            self._history[0] = amax

    def update(self) -> None:
        """Ends the step. A step with an amax of 0 changes nothing, and an infinite amax keeps the scale."""
        history, encodes = advanced(self._history[None], np.array([self.encode_scale]), self, np)
        self._history, self.encode_scale = history[0], encodes.item()

    def _settings(self) -> dict[str, Any]:
        format = {key: value for key, value in asdict(self.format).items() if key != "name"}
        return {"format": format, "history": len(self._history), "algo": self.algo, "margin": self.margin}

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the state, in plain Python values that `torch.save` and JSON can both hold."""
        state = {"encode_scale": self.encode_scale, "amax_history": self._history.tolist()}
        return {"version": STATE_VERSION, **self._settings(), **state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a state saved under the same settings. If it is refused, the scaler is unchanged."""
        if missing := [key for key in self.state_dict() if key not in state]:
            raise ValueError(f"This is not a DelayedScaler's state: it lacks {', '.join(missing)}.")
        if state["version"] != STATE_VERSION:
            raise ValueError(
                f"The state has version {state['version']!r}; this release reads {STATE_VERSION}."
            )
        for key, value in self._settings().items():
            if state[key] != value:
                saved, own = (Format(**state[key]), self.format) if key == "format" else (state[key], value)
                raise ValueError(f"The state was saved with {key}={saved!r}, but this scaler has {own!r}.")
        history, scale = np.array(state["amax_history"], np.float32), float(state["encode_scale"])
        if history.shape != self._history.shape or not (history >= 0).all():
            raise ValueError(f"amax_history must hold {len(self._history)} numbers, none negative or NaN.")
        if not FLOAT32_MIN_NORMAL <= scale <= FLOAT32_MAX:
            raise ValueError(f"encode_scale must be a positive float32, not {scale!r}.")
        self._history, self.encode_scale = history, scale

    def _title(self) -> str:
        settings = f"history={len(self._history)}, algo={self.algo!r}, margin={self.margin}"
        return f"DelayedScaler({self.format}, {settings})"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield "encode scale", f"{self.encode_scale:.6g}"
        yield "clips above", f"{self.format.max / self.encode_scale:.6g}"
        yield "amax of this step", f"{self._history[0]:.6g}"
        yield "largest amax held", f"{self._history.max():.6g}"


@dataclass(frozen=True, init=False)
class Delayed:
    """Delayed scaling for an operand of a recipe. The history itself lives in a run."""

    format: Format
    history: int
    algo: str
    margin: int
    has_state: ClassVar[bool] = True

    def __init__(
        self, format: FormatLike = "e4m3", history: int = 1024, algo: str = "max", margin: int = 0
    ) -> None:
        checked = DelayedScaler(format, history, algo, margin)
        vars(self).update(format=checked.format, history=history, algo=algo, margin=margin)

    def scaler(self, history: np.ndarray | None = None, encode_scale: float = 1.0) -> DelayedScaler:
        """Returns a new scaler with these settings, and with an empty history unless one is given."""
        scaler = DelayedScaler(self.format, self.history, self.algo, self.margin)
        if history is not None:
            scaler._history, scaler.encode_scale = history, encode_scale
        return scaler

    @cached_property
    def rule(self) -> ScaleRule:
        """The rule of a kernel that reads the scale from a run's histories."""
        return ScaleRule(DELAYED, self.format.max * 2.0**-self.margin, FLOAT32_MAX)

    @cached_property
    def scheme(self) -> Scheme:
        return Scheme(self.format)

    def scaling_at(self, encode_scale: float, x: torch.Tensor) -> Scaling:
        """Returns the scaling with this encode scale or, if that is 0, the one from x."""
        return _fixed_scaling(self.format, encode_scale) if encode_scale else self.scaling_from(x)

    def scaling_from(self, x: torch.Tensor) -> Scaling:
        """Returns the scaling that x would get if its own amax were the whole history."""
        if not self.margin:  # the kernel then finds the amax in the same call
            return self.scheme, self.scheme.rule
        scaler = DelayedScaler(self.format, 1, self.algo, self.margin)
        scaler.quantize(x)
        scaler.update()
        return _fixed_scaling(self.format, scaler.encode_scale)

    def describe(self) -> str:
        return f"{self.format}, delayed ({self.algo} of {self.history}, margin {self.margin})"

    __str__ = describe


# How a recipe says that one operand is stored. Both have a `format`, a `rule`, `describe`, the `scheme` that
# decides which kernels can multiply the operand, and `has_state`: whether a run keeps a history for it.
Quantizer = Scheme | Delayed


def as_quantizer(given: SchemeOrFunction | Delayed) -> Quantizer:
    return given if isinstance(given, Delayed) else as_scheme(given)


def is_narrow(cast: Quantizer) -> bool:
    """Returns whether the cast has 8 bits or fewer. A function that does not state its bits counts too."""
    return (element_bits(cast.scheme) or 8) <= 8


def is_repeatable(cast: Quantizer) -> bool:
    """Returns whether the same tensor gets the same cast at any step."""
    scheme = cast.scheme
    if isinstance(scheme, Custom):
        return not asks_for(scheme.function, "state")
    return not cast.has_state and scheme.rounding != "stochastic"
