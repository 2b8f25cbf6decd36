"""FP8 attention as Transformer Engine's `DotProductAttention`, under a recipe with `fp8_dpa`."""

from dataclasses import replace

from precision_lab.core.formats import E4M3
from precision_lab.core.ops.casts.delayed import Delayed
from precision_lab.core.ops.casts.scheme import Scheme
from ..importing import ATTENTION_VARIABLES
from ..planned_recipe import PlannedRecipe
from ..request import Request
from ..script import member, table
from .builtin import TeRecipe, history_keywords

_ENVIRONMENT = f"""for variable, default in {ATTENTION_VARIABLES!r}.items():
    if os.environ.get(variable, default) != default:
        raise ValueError(f"{{variable}} would override the recipe of attention. Unset it.")"""

LIBRARY = """
def require_head_size(site, of_keys, of_values):
    if torch.cuda.get_device_capability() < (10, 0):
        needs, fits = "128 channels", of_keys == of_values == 128
    else:
        needs = "a multiple of 16 channels, up to 128"
        fits = {of_keys, of_values} <= set(range(16, 129, 16)) or (of_keys, of_values) == (192, 128)
    if not fits:
        reason = f"FP8 heads need {needs} on this GPU, and K has {of_keys} and V {of_values}"
        raise attention_refusal(site, f"{reason}. Export the recipe without attention=")


def require_no_clipping(site, is_causal):
    if not is_causal and site.choice not in P_SCALES:  # the first row of a causal P holds a 1
        reason = "without a causal mask, cuDNN's kernel clips P. Export attention='fp8_fixed_p'"
        raise attention_refusal(site, reason)


def require_attention_kernels(names):
    card = torch.cuda.get_device_capability()
    for choice, recipe in ATTENTION_RECIPES.items():
        lowest = 9 if recipe.delayed() else 10
        if not lowest <= card[0] < 12:
            other = " Or use lab.recipe('fp8', attention='fp8'), which is delayed." if card[0] == 9 else ""
            raise ValueError(
                f"This GPU has compute capability {card[0]}.{card[1]}, and the FP8 attention of {choice!r} "
                f"needs {lowest}.0 or more, and less than 12.0. Nothing has been converted. "
                f"Export the recipe without attention=.{other}"
            )
    # The attention of torch and of transformers states its settings. Any other is checked when it runs.
    for site in map(site_of, names, names.values()):
        module = site.module
        is_known = isinstance(module, torch.nn.MultiheadAttention) or hasattr(module, "is_causal")
        if is_known and site.choice in ATTENTION_RECIPES:
            if size := getattr(module, "head_dim", None) or getattr(module, "attention_head_size", None):
                require_head_size(site, size, size)
            require_no_clipping(site, getattr(module, "is_causal", True))


def kind_of_mask(site, mask, is_causal, q, k):
    if type(mask).__name__ == "CausalBias":  # it holds no values
        is_plain = mask.variant.name == "UPPER_LEFT" or q.shape[2] == k.shape[2]
        return "causal" if is_plain else "causal_bottom_right", None
    if mask is None:
        return "causal" if is_causal else "no_mask", None
    rows, keys = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
    seen, causal = mask if mask.dtype == torch.bool else mask == 0, keys <= rows
    is_bias = mask.dtype != torch.bool and (mask.requires_grad or not (seen | (mask < -1000)).all())
    seen = seen & (causal | (not is_causal)).expand(len(q), 1, -1, -1)
    kept = keys < seen.any((1, 2), keepdim=True).sum(-1, keepdim=True)
    kinds = {"no_mask": True, "causal": causal, "causal_bottom_right": keys <= rows + len(keys) - len(rows)}
    for kind, pattern in (kinds | {"padding": kept, "padding_causal": kept & causal}).items():
        if not is_bias and (seen == pattern).all() and seen.any(-1).all():
            return kind, (kept.new_zeros(len(q), 1, 1, len(rows)), ~kept) if "padding" in kind else None
    raise attention_refusal(site, "its FP8 kernels take only causal masks, and padding on the right")


def fix_scale_of_p(scale, _, args, kwargs):
    kwargs["quantizers"]["scaling_fwd"][META_S].scale.fill_(scale)


def attention_layer(choice, module):
    if not hasattr(module, "sdpa_scaling"):
        layer = te.DotProductAttention(1, 1, qkv_format="bshd", attention_type="cross")
        if choice in P_SCALES:
            hook = partial(fix_scale_of_p, P_SCALES[choice])
            layer.fused_attention.register_forward_pre_hook(hook, with_kwargs=True)
        # As a child, it is saved with the model. Only delayed scaling has a history to save.
        (module._modules if ATTENTION_RECIPES[choice].delayed() else vars(module))["sdpa_scaling"] = layer
    return module.sdpa_scaling.train()  # in eval, it may choose a kernel that has no backward pass
#if delayed_attention


def make_room_for_history(choice, module, state, prefix, *_):
    if f"{prefix}sdpa_scaling._extra_state" in state:
        attention_layer(choice, module)
#end


def fp8_attention(site, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    inputs = query, key, value
    if any(x.dim() != 4 or len(x) != len(query) for x in inputs):
        raise attention_refusal(site, "Q, K and V need the axes batch, heads, tokens and channels")
    kind, padding = kind_of_mask(site, attn_mask, is_causal, query, key)
    require_head_size(site, key.shape[3], value.shape[3])
    require_no_clipping(site, kind in ("causal", "padding_causal"))
    if torch.is_autocast_enabled(query.device.type):
        inputs = [x.to(torch.get_autocast_dtype(query.device.type)) for x in inputs]
    q, k, v = (x.transpose(1, 2).contiguous() for x in inputs)
    if q.itemsize != 2:
        raise attention_refusal(site, f"its kernels take bf16 or fp16, not {q.dtype}. Use torch.autocast")
    layer, scale = attention_layer(site.choice, site.module), options.get("scale")
    # One layer keeps the site's scales, so it takes the sizes and settings of each call.
    layer.hidden_size_per_attention_head_k, layer.hidden_size_per_attention_head_v = k.shape[3], v.shape[3]
    layer.num_gqa_groups_per_partition = k.shape[2]
    for part in layer, layer.fused_attention, layer.unfused_attention:
        part.softmax_scale = k.shape[3] ** -0.5 if scale is None else scale
    layer.attention_dropout = layer.fused_attention.attention_dropout = dropout_p
    layer.unfused_attention.attention_dropout.p = dropout_p
    # The library leaves the update of the gradients' scales to a step's first Linear, and there may be none.
    state = FP8GlobalStateManager
    learning = [x for x in (q, k, v) if x.requires_grad and torch.is_grad_enabled()]
    if learning and (state.is_first_fp8_module() or not state.is_fp8_enabled()):
        learning[0].register_hook(lambda _: state.reduce_and_update_fp8_tensors(forward=False))
    with te.autocast(recipe=ATTENTION_RECIPES[site.choice], amax_reduction_group=state.get_fp8_group()):
        try:
            y = layer(q, k, v, padding, attn_mask_type=kind, window_size=(-1, 0 if "causal" in kind else -1))
        except ValueError as error:
            if "attention backend" not in str(error):
                raise
            reason = f"cuDNN has no FP8 kernel for the mask {kind} over {q.shape[1]} × {k.shape[1]} tokens"
            raise attention_refusal(site, f"{reason}. Try a newer cuDNN") from error
    y = y.unflatten(2, (q.shape[2], -1)).transpose(1, 2)
    return y.contiguous() if query.is_contiguous() else y  # as torch does, it keeps the queries' layout
"""


def _fixed_scale_of_p(planned: PlannedRecipe) -> float | None:
    """Returns what P is multiplied by, if that is a constant."""
    p = planned.attention.p
    return 1 / p.scale if isinstance(p, Scheme) and isinstance(p.scale, float) else None


def conditions(request: Request) -> str:
    """Returns the source of P_SCALES, and of the check of the environment."""
    scales = {planned.label: _fixed_scale_of_p(planned) for planned in request.fp8_attention}
    rows = (f"{label!r}: {scale}" for label, scale in scales.items() if scale)
    return f"{table('P_SCALES', rows)}\n{_ENVIRONMENT}"


def attention_recipe(planned: PlannedRecipe) -> TeRecipe:
    """Returns the `TeRecipe` that computes the recipe's attention exactly, or raises `Unsupported`."""
    attention = planned.recipe.attention
    assert attention
    format = member("recipes.Format", "E4M3" if attention.do.scheme.format == E4M3 else "HYBRID")
    keywords = {"fp8_format": format, "fp8_dpa": True}
    if isinstance(attention.q, Delayed):
        nearest = TeRecipe("DelayedScaling", keywords | history_keywords(attention.q), {}, {})
    else:
        has_pow2_scales = attention.q.scheme.scale == "pow2"
        nearest = TeRecipe("Float8CurrentScaling", keywords | {"use_power_2_scales": has_pow2_scales}, {}, {})
    offered = nearest.computed_attention()
    if scale := _fixed_scale_of_p(planned):
        offered = replace(offered, p=Scheme(E4M3, scale=1 / scale))
    planned.require_attention(offered, "It has attention='fp8', which is its fp8_dpa, and 'fp8_fixed_p'")
    return nearest
