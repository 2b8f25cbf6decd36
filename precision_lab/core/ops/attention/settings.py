"""How attention is computed, as a frozen value."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...common.display import Displayed
from ...common.errors import optional_integer, require_choice, require_flag, require_integer
from ...formats import FP32
from ...hardware import GPU
from ..casts.custom import Custom, SchemeOrFunction, element_bits
from ..casts.delayed import Delayed, Quantizer, as_quantizer, is_narrow, is_repeatable
from ..casts.scheme import Scheme, get_scheme
from ..casts.user_function import asks_for
from ..products.contraction import check_promotion, check_rotation, require_no_function
from ..products.tensor_core import CoreProgram, make_program

Cast = SchemeOrFunction | Quantizer
INPUTS = "q", "k", "v"
FORWARD, BACKWARD = (*INPUTS, "p", "out"), ("do", "ds", "dqkv")
SCALES = ("tensor", "head", "kv_head", "token", "qkv")
KERNELS = "flash", "cudnn"
TILE, CUDNN_TILE = 128, 256
NO_CAST = get_scheme(FP32)
WHY_P_CLIPS = (
    "cuDNN's kernel takes P's scale from the normalised P, but casts P before normalising it. "
    "'fp8_fixed_p' avoids that"
)


class CorePrograms(NamedTuple):
    """How a GPU runs the two products."""

    scores: CoreProgram
    output: CoreProgram


@dataclass(frozen=True, init=False, repr=False)
class Attention(Displayed):
    """A cast for each tensor of attention, and the way that its sum is kept.

    `inputs` is the cast of `q`, `k`, `v` and the probabilities `p`, and of the gradients of the output (`do`)
    and of the scores (`ds`), unless they have their own. `dqkv` is that of the three resulting gradients.
    Blocks run along each product's reduction: the head's channels for Q and K, and the keys for P and V.

    `scales` says what one scale of Q, K and V covers, where their casts have no blocks: the "tensor", a
    "head", all the heads that share a "kv_head", a "token", or all of "qkv" together. `smooth_k` removes K's
    mean over the keys first.

    P is cast a `tile` of keys at a time, while its row's largest value so far is 1. With `normalize_p` it is
    cast after the division by the row's sum. A tensor core's running sum moves to float32 after every
    `promote_every` keys.

    `kernel` is "flash" for FlashAttention's order of work, or "cudnn" for that of cuDNN's FP8 kernels. Those
    scale P by the amax that it has once it is normalised, although they cast it before that, and so clip it.

    >>> Attention("fp8", v="bf16").v.describe()
    'bf16'
    """

    q: Quantizer
    k: Quantizer
    v: Quantizer
    p: Quantizer
    out: Quantizer
    do: Quantizer
    ds: Quantizer
    dqkv: Quantizer
    scales: str = field(default="tensor", kw_only=True)
    smooth_k: bool = field(default=False, kw_only=True)
    normalize_p: bool = field(default=False, kw_only=True)
    tile: int = field(default=TILE, kw_only=True)
    promote_every: int | None = field(default=None, kw_only=True)
    kernel: str = field(default="flash", kw_only=True)

    def __init__(
        self,
        inputs: Cast = "bf16",
        *,
        q: Cast | None = None,
        k: Cast | None = None,
        v: Cast | None = None,
        p: Cast | None = None,
        out: Cast = "fp32",
        do: Cast | None = None,
        ds: Cast | None = None,
        dqkv: Cast = "fp32",
        scales: str = "tensor",
        smooth_k: bool = False,
        normalize_p: bool = False,
        tile: int = TILE,
        promote_every: int | None = None,
        kernel: str = "flash",
    ) -> None:
        shared = as_quantizer(inputs)
        given = {"q": q, "k": k, "v": v, "p": p, "out": out, "do": do, "ds": ds, "dqkv": dqkv}
        for name, cast in given.items():
            default = _by_rows(shared) if name in ("p", "ds") else shared
            vars(self)[name] = default if cast is None else as_quantizer(cast)
        require_choice("scales", scales, SCALES)
        require_choice("kernel", kernel, KERNELS)
        vars(self).update(
            scales=scales,
            kernel=kernel,
            smooth_k=require_flag("smooth_k", smooth_k),
            normalize_p=require_flag("normalize_p", normalize_p),
            tile=require_integer("tile", tile, 1),
            promote_every=optional_integer("promote_every", promote_every, 1),
        )
        self._check_scales()
        self._check_tiles()
        if self.is_cudnn:
            self._check_cudnn()

    def _check_scales(self) -> None:
        for name, cast in self.casts():
            if isinstance(cast, Custom) and asks_for(cast.function, "state"):
                raise ValueError(f"Attention keeps no state for a function, and {cast} asks for one.")
            if name in INPUTS and self.scales != "tensor":
                if not has_one_scale(cast) or (cast.has_state and self.scales != "qkv"):
                    raise ValueError(
                        f"scales={self.scales!r} needs casts such as 'fp8', with one scale that is taken "
                        f"from the tensor. That of {name} is: {cast.describe()}."
                    )
                if self.scales == "qkv" and cast != self.q:
                    raise ValueError("scales='qkv' gives Q, K and V one scale, so they need the same cast.")
        for name in "p", "ds":  # these only exist a band of queries at a time
            scheme = getattr(self, name).scheme
            is_simple = scheme.scale in ("fp32", "pow2", "e8m0_up", "e8m0_floor") and not scheme.zero_point
            has_tall_blocks = scheme.block is not None and scheme.block[0] != 1
            if has_tall_blocks or (has_one_scale(scheme) and not is_simple):
                raise ValueError(
                    f"{name} is cast a few queries at a time, so it needs blocks within a row, or one scale "
                    f"from its amax. It has: {scheme.describe()}."
                )

    def _check_tiles(self) -> None:
        for name in "p", "v":
            scheme = getattr(self, name).scheme
            block_length = scheme.block[1] if scheme.block else -1
            for length in block_length, scheme.hadamard_size:
                if length > 0 and self.tile % length:
                    raise ValueError(
                        f"{name} is cast in runs of {length} keys, which do not divide tile={self.tile}."
                    )
        if (every := self.promote_every) and self.tile % every and every % self.tile:
            raise ValueError(f"promote_every={every} must divide tile={self.tile}, or be a multiple of it.")

    def _check_cudnn(self) -> None:
        if self.normalize_p:
            raise ValueError("kernel='cudnn' casts P before it is normalised, so it takes no normalize_p.")
        ds = self.ds.scheme
        if isinstance(ds, Custom) or ds.block or ds.hadamard or ds.rounding != "nearest_even":
            raise ValueError(f"kernel='cudnn' rounds ds to nearest with one scale. It has: {ds.describe()}.")

    @property
    def is_cudnn(self) -> bool:
        return self.kernel == "cudnn"

    @property
    def can_clip_p(self) -> bool:
        """Whether P is cast before it is normalised, with a scale that is meant for it afterwards."""
        return self.is_cudnn and has_one_scale(self.p)

    def casts(self) -> Iterator[tuple[str, Quantizer]]:
        return ((name, getattr(self, name)) for name in FORWARD + BACKWARD)

    def name_of_scale(self, tensor: str) -> str:
        """Returns the name that a tensor's statistics and amax history are kept under."""
        return "qkv" if self.scales == "qkv" and tensor in INPUTS else tensor

    @property
    def bits(self) -> int:
        """The width of the widest operand of the forward pass. A function of unknown size counts as 8."""
        return max(element_bits(cast.scheme) or 8 for cast in (self.q, self.k, self.v, self.p))

    @property
    def is_narrow(self) -> bool:
        """Whether any cast is to 8 bits or fewer. A function of unknown size counts as 8."""
        return any(is_narrow(cast) for _, cast in self.casts())

    @property
    def is_repeatable(self) -> bool:
        """Whether the same tensors give the same result at any step."""
        return all(is_repeatable(getattr(self, name)) for name in FORWARD)

    @property
    def drops_unseen_keys(self) -> bool:
        """Whether keys that no query sees must be kept from changing the casts of the others.

        A fixed scale needs no care, and Transformer Engine really does let those keys set its scales.
        """
        is_fixed = all(isinstance(cast.scheme.scale, float) for cast in (self.k, self.v))
        return not self.is_cudnn and (self.smooth_k or not is_fixed)

    def scheme_in_a_head(self, tensor: str, scheme: Scheme, rows: int) -> Scheme:
        """Returns the scheme with blocks that stay within each head's matrix, which has this many rows."""
        if tensor in INPUTS and self.scales in ("head", "kv_head", "token"):
            by_token = (-1, 1) if tensor == "v" else (1, -1)  # V is cast as its transpose
            block = by_token if self.scales == "token" else (-1, -1)
        elif scheme.block:
            block = scheme.block
        else:
            return scheme
        return replace(scheme, block=(max(rows, 1), block[1]) if block[0] == -1 else block)

    def core_programs(self, gpu: GPU | None) -> CorePrograms | None:
        """Returns how the GPU's tensor cores run both products, or None with no GPU, for float32 sums."""
        every = self.promote_every
        check_promotion(gpu, every)
        if gpu is None:
            return None
        q, k, v, p = (self.scheme_in_a_head(name, getattr(self, name).scheme, 2) for name in (*INPUTS, "p"))
        for pair in (q, k), (p, v):
            require_no_function(pair, gpu)
            check_rotation(*pair)
        within_a_tile = every if every and every <= self.tile else None
        has_blocks = any(scheme.block and scheme.block[1] > 0 for scheme in (q, k))
        programs = CorePrograms(
            make_program(gpu, (q, k), FP32, within_a_tile if has_blocks else None),
            make_program(gpu, (p, v), FP32, within_a_tile),
        )
        terms = programs.output.core.terms
        if self.tile % terms:
            raise ValueError(f"{gpu} adds {terms} products at once, and tile={self.tile} is no multiple.")
        return programs

    def describe(self) -> str:
        return "; ".join(f"{name}: {text}" for name, text in self._rows())

    def _title(self) -> str:
        return "Attention"

    def _rows(self) -> Iterator[tuple[str, str]]:
        return self.setting_rows()

    def setting_rows(self) -> Iterator[tuple[str, str]]:
        names_by_text: dict[str, list[str]] = {}
        for name, cast in self.casts():
            text = cast.describe()
            if name in INPUTS and self.scales != "tensor":
                extent = "for all three" if self.scales == "qkv" else f"per {self.scales}"
                extent = extent.replace("kv_head", "head of K and V")
                if "per tensor" in text:
                    text = text.replace("per tensor", extent)
                else:
                    text = f"{text}, one scale {extent}"
            if cast != NO_CAST:
                names_by_text.setdefault(text, []).append(name)
        yield from ((", ".join(names), text) for text, names in names_by_text.items())
        if self.smooth_k:
            yield "k's mean", "removed first"
        yield "p is cast", "after it is normalised" if self.normalize_p else f"in tiles of {self.tile} keys"
        if self.is_cudnn:
            yield "kernel", "cuDNN's"
        if self.promote_every:
            yield "promoted", f"every {self.promote_every} keys"


def has_one_scale(cast: Quantizer) -> bool:
    """Returns whether a whole tensor shares one scale that is not fixed beforehand."""
    scheme = cast.scheme
    return scheme.block is None and not isinstance(scheme.scale, float) and not isinstance(scheme, Custom)


def _by_rows(cast: Quantizer) -> Quantizer:
    """Returns the cast with its blocks, if it has any, cut down to one row."""
    if isinstance(cast, Scheme) and cast.block and cast.block[0] != 1:
        return replace(cast, block=(1, cast.block[1]))
    return cast


def _like_cudnn(forward: Cast, backward: Cast) -> Attention:
    gradients: dict[str, Any] = dict.fromkeys(BACKWARD, backward)
    return Attention(forward, out=forward, **gradients, scales="qkv", tile=CUDNN_TILE, kernel="cudnn")


def like_transformer_engine(forward: Quantizer, backward: Quantizer) -> Attention:
    """Returns what Transformer Engine's `fp8_dpa` runs, under a recipe with these casts for the two passes.

    Under current scaling, the tensors that a kernel never writes out take the previous step's scale, and
    those that it does write are left in the model's dtype.
    """
    attention = _like_cudnn(forward, backward)
    if forward.has_state:
        return attention
    p, ds = (Delayed(cast.format, 1, "most_recent") for cast in (forward, backward))
    return replace(attention, p=p, ds=ds, out=NO_CAST, dqkv=NO_CAST)


FIXED_P_SCALE = 256  # which holds a probability of 1, also after dropout
FIXED_P = Scheme("e4m3", scale=1 / FIXED_P_SCALE)
ATTENTIONS = {
    "fp8_dpa": _like_cudnn("fp8", Scheme("e5m2")),  # delayed scaling, once it has settled
    "fp8_fixed_p": replace(_like_cudnn("fp8", Scheme("e5m2")), p=FIXED_P),
    # FlashAttention-3 has FP8 only in its forward pass.
    "fp8_flash": Attention("fp8", p=FIXED_P, out="bf16", do="bf16", ds="bf16", scales="kv_head"),
}
AttentionLike = Attention | Cast


def get_attention(given: AttentionLike) -> Attention:
    """Returns the preset of this name, or an `Attention` with this one cast for all its operands."""
    if isinstance(given, Attention):
        return given
    return ATTENTIONS[given] if isinstance(given, str) and given in ATTENTIONS else Attention(given)
