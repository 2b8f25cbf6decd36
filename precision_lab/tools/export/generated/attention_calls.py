"""The generated code that takes over a model's calls of `scaled_dot_product_attention`.

Any call of a module may be the first to compute attention, so modules are watched for good. The code uses
helpers that `bare_weights.FOLLOWING` defines.
"""

ATTENDING = '''
Site = namedtuple("Site", "name choice module began_in_autograd_function")
WATCHER = ContextVar("watcher", default=None)


def attention_refusal(site, reason):
    way_out = f"Or add {({site.name: 'fp32'})} to the plan to leave it as it is"
    return ValueError(f"Cannot run {site.name!r} as the plan asks: {reason}. {way_out}.")


class AttentionWatcher(torch.overrides.TorchFunctionMode):
    """`stages` marks each product of two activations as 1, and what a softmax makes of it as 2."""

    def __init__(self):
        super().__init__()
        self.stages, self.has_attended = WeakIdKeyDictionary(), False
        self.site = None  # that of the innermost running module

    def __torch_function__(self, func, types, args=(), kwargs=None):
        op, kwargs, site = getattr(func, "__name__", "").split(".")[0], kwargs or {}, self.site
        if op == "multi_head_attention_forward":
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if op == "scaled_dot_product_attention":
            self.has_attended = True
            return self.attend(site, func, args, kwargs)
        if "attention" in op or "attn" in op:
            self.require_no_conversion(site, f"it uses {op}", args[0] if args else None)
            return func(*args, **kwargs)
        is_product = op.strip("_") in PRODUCTS
        tensors = list(tensors_in([*args, *kwargs.values()])) if is_product or self.stages else []
        stage = max((self.stages.get(x, 0) for x in tensors), default=0)
        if is_product:
            bases = (x if x._base is None else x._base for x in tensors)
            has_weight = op == "linear" or any(isinstance(x, torch.nn.Parameter) for x in bases)
            if stage == 2 and not has_weight:
                self.require_no_conversion(site, "its attention is hand-written", tensors[-1])
            stage = int(stage < 2 and not has_weight)
        result = func(*args, **kwargs)
        for x in tensors_in([result] if stage else []):
            self.stages[x] = 2 if "softmax" in op else stage
        return result

    def require_no_conversion(self, site, reason, x):
        self.has_attended = True
        way_out = 'Call scaled_dot_product_attention, as attn_implementation="sdpa" and need_weights=False do'
#if fp8_attention
        if site.choice in ATTENTION_RECIPES:
            raise attention_refusal(site, f"{reason}. {way_out}")
#end
#if attention_dtypes
        if torch.is_tensor(x) and (dtype := ATTENTION_DTYPES.get(site.choice)):
            is_autocast = torch.is_autocast_enabled(x.device.type)
            if dtype != (torch.get_autocast_dtype(x.device.type) if is_autocast else x.dtype):
                raise attention_refusal(site, f"{reason}, and not in {dtype}. {way_out}")
#end

    def attend(self, site, func, args, kwargs):
        converted = func
#if fp8_attention
        if site.choice in ATTENTION_RECIPES:
            converted = partial(unfollowed, fp8_attention, site)
#end
#if attention_dtypes
        if site.choice in ATTENTION_DTYPES:
            converted = partial(in_dtype, ATTENTION_DTYPES[site.choice], converted)
#end
        if converted is not func and in_autograd_function() and not site.began_in_autograd_function:
            raise attention_refusal(site, "it is in an autograd function. Checkpoint whole modules")
        return converted(*args, **kwargs)


@torch.compiler.disable
def watched(site, forward, /, *args, **kwargs):
    token = WATCHER.set(watcher := WATCHER.get() or AttentionWatcher())
    outer, watcher.site = watcher.site, site._replace(began_in_autograd_function=in_autograd_function())
    try:
        if outer:
            return forward(*args, **kwargs)
        with torch.compiler.set_stance("force_eager"), watcher:  # a compiled function would hide its ops
            result = forward(*args, **kwargs)
    finally:
        watcher.site = outer
        WATCHER.reset(token)
#if fp8_attention
    if site.name == "sdpa" and not watcher.has_attended:
        raise ValueError("The plan has FP8 attention, and the model called no scaled_dot_product_attention.")
#end
    return result


def site_of(module, paths):
    names = [f"{path}.sdpa".lstrip(".") for path in paths]
    return Site(names[0], choose(*names), module, False)


def watch_attention(module, paths):
    site = site_of(module, paths)
    module.forward = update_wrapper(partial(watched, site, module.forward), module.forward)
#if delayed_attention
    if site.choice in ATTENTION_RECIPES:
        module.register_load_state_dict_pre_hook(partial(make_room_for_history, site.choice))
#end
'''
