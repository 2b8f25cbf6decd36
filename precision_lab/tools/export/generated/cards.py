"""The generated check that the card at hand has a recipe's kernels. `prepare` makes it before any change."""

from precision_lab.core.ops.casts.scheme import Scheme
from precision_lab.models.tracing.layers import is_attention
from ..request import Request
from ..script import table

_REQUIRE_CARD = """def require_card():
    card = torch.cuda.get_device_capability() if torch.cuda.is_available() and not torch.version.hip else None
    for choice, (lowest, below) in CAPABILITIES.items():
        if card and {runs_kernels}not lowest <= card[0] + card[1] / 10 < (below or 99):
            needs = f"{{lowest}} or more" + (f", and less than {{below}}" if below else "")
            raise ValueError(
                f"This GPU has compute capability {{card[0]}}.{{card[1]}}, and the kernels of {{choice!r}} "
                f"need {{needs}}. Nothing has been converted. {way_out}."
            )"""
_WAYS_OUT = {
    "te": "Export fp8_current for 8.9 or more, fp8_block for 9.0 or more, and otherwise bf16",
    "torchao": "Set EMULATE = True for the same casts, or export fp8_current for 8.9 or more",
}


def _lowest_capability(scheme: Scheme, target: str) -> float:
    if scheme.scale == "ue5m3":
        return 10.7
    if scheme.scale_format or str(scheme.scale).startswith("e8m0"):
        return 10.0
    return 9.0 if scheme.block and target == "te" else 8.9


def card_check(request: Request) -> list[str]:
    """Returns the source of CAPABILITIES, with the range that each recipe needs, and of `require_card`."""
    in_layers = {planned for glob, planned in request.globs.items() if not is_attention(glob)}
    rows = []
    for planned in filter(in_layers.__contains__, request.quantised):
        schemes = [cast.scheme for _, _, cast in planned.recipe.casts()]
        lowest = max(_lowest_capability(scheme, request.target) for scheme in schemes)
        has_mx = any(str(scheme.scale).startswith("e8m0") for scheme in schemes)
        rows.append(f"{planned.label!r}: {lowest, 12.0 if has_mx and request.target == 'te' else None}")
    runs_kernels = "not EMULATE and " if request.target == "torchao" else ""
    function = _REQUIRE_CARD.format(runs_kernels=runs_kernels, way_out=_WAYS_OUT[request.target])
    return [table("CAPABILITIES", rows), function]
