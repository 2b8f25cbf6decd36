"""The generated code for weights that are multiplied outside a Linear: routers, attention and experts.

Only a run tells a router's weight from a position table. So each module's forward is followed, and goes back
to normal after a call in which it had nothing to convert.
"""

_WEIGHTS = r"""
# A weight that is multiplied outside a Linear is followed to its products, and converted there.
Weight = namedtuple("Weight", "name choice module attribute is_bare is_gathered", defaults=[False, False])
CONVOLUTION = torch.nn.modules.conv._ConvNd
NOT_BARE = CONVOLUTION, torch.nn.Embedding, torch.nn.utils.parametrize.ParametrizationList


def has_custom_forward(module):
    is_script = isinstance(module, torch.jit.ScriptModule)
    return not is_script and not type(module).forward.__module__.startswith("torch.nn.")


def own_weights(module, paths):
    for own, parameter in module.named_parameters(recurse=False):
        if torch.nn.parameter.is_lazy(parameter) or parameter.dim() < 2:
            continue
        ending = r"(^|\.)(parametrizations\.weight\.original\d*|weight(_orig|_v|_g)?)$"
        names = [re.sub(ending, "", f"{path}.{own}".lstrip(".")) for path in paths]
        choice, computed = choose(*names), re.sub("_(orig|v|g)$", "", own)
        is_bare = len(parameter) > 1 and not is_linear(module) and not isinstance(module, NOT_BARE)
#if experts
        if parameter.dim() == 3 and len(parameter) > 1 and not isinstance(module, CONVOLUTION):
            choice = choose_for_stack(module, paths, names, own, len(parameter))
#end
        yield Weight(names[0], choice, module, computed if computed in vars(module) else own, is_bare)
#if experts


def choose_for_stack(module, paths, names, own, count):
    spellings = [(name, "") for name in names]  # experts.up.3 is also experts.3.up
    spellings += [(path, f".{own}") for path, name in zip(paths, names) if len(name) > len(path)]
    choices = {choose(*(f"{a}.{i}{b}".lstrip(".") for a, b in spellings)) for i in range(count)}
    if len(choices) > 1:
        raise ValueError(f"The experts of {names[0]!r} share a stack. Give all of them one recipe.")
    (choice,) = choices
#if quantised
    how = getattr(getattr(module, "config", None), "_experts_implementation", None)
    if choice in RECIPES and how not in EXPERT_IMPLEMENTATIONS:
        raise ValueError(f"{how!r} experts would bypass the conversion of {names[0]!r}. {USE_GROUPED_MM}.")
#end
    return choice
#end
"""

_QUANTISED_PRODUCTS = '''
#if quantised

def refusal(weight, reason):
    way_out = f"Or add {({weight.name: 'bf16'})} to the plan to leave it unquantised"
    return ValueError(f"Cannot run {weight.name!r} as {weight.choice}: {reason}. {way_out}.")


def padded(x, *multiples):
    # Zeros change no scale and no sum.
    extra = [-side % n if side else n for side, n in zip(x.shape[-2:], multiples)]
    return torch.nn.functional.pad(x, (0, extra[1], 0, extra[0])) if any(extra) else x


def quantised(weight, groups, matrices):
    """Each group of rows times the transpose of its matrix, as one tensor."""
#if held
    if weight.choice in DTYPES:
        require_dtype(DTYPES[weight.choice], matrices)
#end
#if delayed
    require_history(weight, matrices)
#end
    inputs = [padded(rows.to(matrices.dtype), 128, SIDE_MULTIPLE) for rows in groups]
    sizes, stack = [len(rows) for rows in inputs], padded(matrices, SIDE_MULTIPLE, SIDE_MULTIPLE)
    with torch.autocast(stack.device.type, enabled=False):
        outputs = multiply(weight, torch.cat(inputs), stack.contiguous(), sizes).split(sizes)
    return torch.cat([y[: len(rows), : matrices.shape[1]] for y, rows in zip(outputs, groups)])


def quantised_linear(weight, x, matrix, bias=None):
    if torch.is_autocast_enabled(x.device.type):
        matrix = matrix.to(torch.get_autocast_dtype(x.device.type))
    y = quantised(weight, [x.reshape(-1, x.shape[-1])], matrix[None]).view(*x.shape[:-1], len(matrix))
    return y if bias is None else y + bias.to(y.dtype)


def quantised_product(weight, tensor, op, args, kwargs):
    """`tensor` is the operand that comes from the weight."""
    if op == "linear" and tensor.dim() == 2:
        given = dict(zip(("input", "weight", "bias"), args), **kwargs)
        return quantised_linear(weight, given["input"], tensor, given.get("bias"))
    if op == "addmm" and not kwargs and tensor is args[2]:
        return quantised_linear(weight, args[1], tensor.T, args[0])
    is_matmul = op in ("matmul", "__matmul__", "mm", "bmm") and not kwargs
    if is_matmul and tensor.dim() == 2:
        if tensor is args[1]:
            return quantised_linear(weight, args[0], tensor.T)
        if args[1].dim() > 1:
            return quantised_linear(weight, args[1].mT, tensor).mT
#if experts
    if weight.is_gathered:
        raise refusal(weight, f"its experts are copied for each token. {USE_GROUPED_MM}")
    if tensor.dim() == 3 and len(args) > 1 and tensor is args[1]:
        x, given = args[0], dict(zip(("offs", "bias", "out_dtype"), args[2:]), **kwargs)
        ends = given.pop("offs", None)
        if "grouped_mm" in op and x.dim() == 2 and all(value is None for value in given.values()):
            *groups, unrouted = x.tensor_split(ends.tolist())
            return torch.nn.functional.pad(quantised(weight, groups, tensor.mT), (0, 0, 0, len(unrouted)))
        if is_matmul and x.dim() in (2, 3):
            groups = x.expand(len(tensor), *x.shape[-2:]).unbind()
            return quantised(weight, groups, tensor.mT).unflatten(0, (len(tensor), x.shape[-2]))
#end
#if no_experts
    if tensor.dim() == 3:
        raise refusal(weight, "the model showed no experts. Export without model= to get the code for them")
#end
    raise refusal(weight, f"this use of {op} cannot be converted. Write it with F.linear or grouped_mm")

#end
'''

_FOLLOWER = '''
PRODUCTS = {"linear", "bilinear", "matmul", "rmatmul", "linalg_matmul", "linalg_multi_dot", "mm", "bmm", "mv"}
PRODUCTS |= {"addmm", "addbmm", "baddbmm", "addmv", "einsum", "tensordot", "inner"}
PRODUCTS |= {"grouped_mm", "grouped_mm_fallback"}
#if convolutions
PRODUCTS |= {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
#end
FOLLOWER = ContextVar("follower", default=None)  # that of the innermost running module


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def unfollowed(forward, *args, **kwargs):
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    token = FOLLOWER.set(None)
    try:
        return forward(*args, **kwargs)
    finally:
        FOLLOWER.reset(token)


def in_autograd_function():
    return not torch.autograd.forward_ad._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class Follower(torch.overrides.TorchFunctionMode):
    """One call of a module. `origins` has the weights behind each tensor that no activation went into."""

    def __init__(self, forward):
        super().__init__()
        self.forward, self.outer, module = forward, FOLLOWER.get(), forward.module
        self.began_in_autograd_function = in_autograd_function()
        self.origins = self.outer.origins if self.outer else WeakIdKeyDictionary()
        for constant in (*module.parameters(), *module.buffers()):
            self.origins[constant] = ()
        for weight in reversed(forward.weights):  # a tied weight goes by its first name
            self.origins[getattr(weight.module, weight.attribute)] = (weight,)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or FOLLOWER.get() is not self:
            return func(*args, **kwargs)
        op, tensors = getattr(func, "__name__", "").split(".")[0], list(tensors_in([*args, *kwargs.values()]))
        if op == "multi_head_attention_forward":
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if op in ("to", "type_as", "view_as", "expand_as", "reshape_as"):
            tensors = tensors[:1]
        has_activation = any(x.dim() and x not in self.origins for x in tensors)
        if op == "linear" or (has_activation and op.strip("_") in PRODUCTS):
            return self.product(func, op, tensors, args, kwargs)
        result = func(*args, **kwargs)
        weights = tuple(dict.fromkeys(weight for x in tensors for weight in self.origins.get(x, ())))
#if experts
        if has_activation and op in ("__getitem__", "index_select") and tensors[0].dim() == 3:
            weights = tuple(weight._replace(is_gathered=True) for weight in self.origins.get(tensors[0], ()))
            has_activation = not weights
#end
        for x in tensors_in([args[0] if op == "__setitem__" else result]):
            self.forward.unread -= {weight.name for weight in weights}
            if has_activation or not any(x in self.origins for x in tensors):
                self.origins.pop(x, None)
            else:
                self.origins[x] = weights
        return result

    def product(self, func, op, tensors, args, kwargs):
        if op == "linear":
            tensors = [kwargs["weight"] if "weight" in kwargs else args[1]]
        elif "add" in op:  # the first is only added
            tensors = tensors[1:]
        tensor = next((x for x in reversed(tensors) if self.origins.get(x)), tensors[0])
        weights = self.origins.get(tensor, ())
        if not weights and op == "linear" and tensor.dim() == 2:  # no parameter's, so it goes by its shape
            names = [f"{path}.{len(tensor)}x{tensor.shape[1]}".lstrip(".") for path in self.forward.paths]
            weights = [Weight(names[0], choose(*names), self.forward.module, "")]
        planned = [weight for weight in weights if weight.choice in PLANNED]
#if convolutions
        if op.startswith("conv"):
            planned = [weight for weight in planned if weight.choice in CONVOLUTIONS]
#end
        if not planned:
            return func(*args, **kwargs)
        weight = planned[0]
        if any(other.choice != weight.choice for other in weights):
            raise ValueError(f"{[w.name for w in weights]} are in one product, so they need one recipe.")
        if in_autograd_function() and not self.began_in_autograd_function:
            raise ValueError(
                f"{weight.name!r} is multiplied in an autograd or checkpointed function, whose backward pass "
                f"cannot be followed. Checkpoint whole modules, or add {({weight.name: 'fp32'})} to the plan."
            )
        follower, self.forward.converts = self, True
        while follower.outer and weight.module not in follower.forward.module.modules():
            follower = follower.outer  # the weight was handed in, so its way here must be followed too
            follower.forward.converts = True
#if quantised
        if weight.choice in RECIPES:
            return unfollowed(quantised_product, weight, tensor, op, args, kwargs)
#end
#if unquantised
        dtype = DTYPES[weight.choice]
        if "grouped_mm" in op:  # which autocast leaves alone
            return func(args[0].to(dtype), args[1].to(dtype), *args[2:], **kwargs).to(args[0].dtype)
        with torch.autocast(tensor.device.type, dtype):
            return func(*args, **kwargs).to(tensor.dtype)
#end


class FollowedForward:
    """Stands in for a module's forward, until a call shows that the module has no product to convert."""

    def __init__(self, module, paths, weights):
        update_wrapper(self, module.forward)
        self.module, self.paths, self.weights, self.converts = module, paths, weights, False
        bare = [weight for weight in weights if weight.is_bare and weight.choice in PLANNED]
        self.unread = {weight.name for weight in bare if weight.module is module}
        # Following breaks a compiled graph, so there it needs a sign that a weight is used.
        code = getattr(inspect.unwrap(module.forward), "__code__", None)
        self.breaks_graph = bool(bare or (weights and code and "weight" in code.co_names))

    def __call__(self, *args, **kwargs):
        if torch.compiler.is_compiling() and not self.breaks_graph:
            return self.__wrapped__(*args, **kwargs)
        return self.follow(args, kwargs)

    @torch.compiler.disable
    def follow(self, args, kwargs):
        token = FOLLOWER.set(follower := Follower(self))
        try:
            with follower:
                result = self.__wrapped__(*args, **kwargs)
        finally:
            FOLLOWER.reset(token)
        if not self.converts and not self.unread and vars(self.module).get("forward") is self:
            del self.module.forward
            if self.module.forward != self.__wrapped__:
                self.module.forward = self.__wrapped__
        return result
'''

FOLLOWING = _WEIGHTS + _QUANTISED_PRODUCTS + _FOLLOWER
