"""Writes checkpoints with Transformer Engine's own recipes, scale update and `get_extra_state`.

It patches the process, so it runs as a script: `python te_checkpoints.py FOLDER`.
"""

import enum
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from te_on_cpu import common, quantization, te

torch.cuda.synchronize = lambda: None
torch.manual_seed(0)
recipes, folder = common.recipe, Path(sys.argv[1])
DType = enum.IntEnum("DType", {"kFloat8E4M3": 7, "kFloat8E5M2": 8})  # the numbers of transformer_engine.h


def trained(recipe, forward, backward):
    """An `fp8_meta` after five steps that saw about these amaxes. A 0 is a tensor that is not cast."""
    meta = {"recipe": recipe, "fp8_checkpoint": True}
    for key, mode, amaxes in ("fwd", "forward", forward), ("bwd", "backward", backward):
        state = quantization.RecipeState.create(recipe, mode=mode, num_quantizers=len(amaxes), device="cpu")
        for drift in (0.95, 0.96, 0.97, 0.98, 0.99) if recipe.delayed() else ():
            state.amax_history[0] = torch.tensor(amaxes) * drift
            top = getattr(recipe.fp8_format.value, f"max_{key}")
            quantization._amax_and_scale_update(state.amax_history, state.scale, top, recipe)
        meta[f"scaling_{key}"] = state
    return meta


def module_state(recipe, *weights):
    forward = [amax for weight in weights for amax in (5.0, float(weight.abs().max()), 0.0)]
    module = SimpleNamespace(fp8_meta=trained(recipe, forward, [1e-4, 0.0] * len(weights)))
    return te.module.base.TransformerEngineBaseModule.get_extra_state(module)


def model(recipe):
    # Sizes far apart, so that a weight paired with the wrong scale is flagged.
    a, b, c = (torch.randn(64, 64) * size for size in (0.002, 0.03, 0.5))
    meta = trained(recipe, [5.0, float(b.abs().max())], [1e-4])
    op = SimpleNamespace(_fp8_metas={"forward": meta, "backward": meta})
    norm = {"layer_norm_weight": torch.ones(64)}
    layers = {
        "linear": {"weight": a.bfloat16(), "bias": torch.ones(64), "_extra_state": module_state(recipe, a)},
        "qkv": {**norm, "query_weight": a, "key_weight": b, "_extra_state": module_state(recipe, b)},
        "mlp": {**norm, "fc1_weight": a, "fc2_weight": c, "_extra_state": module_state(recipe, a, c)},
        "experts": {"weight0": c, "weight1": a, "weight2": b, "_extra_state": module_state(recipe, c, a, b)},
        "grouped": {"weight": torch.stack([a, c]), "_extra_state": module_state(recipe, a, c)},
        "op": {"weight": b, "_extra_state": te.ops.BasicOperation.get_extra_state(op)},
        "norm": {"weight": torch.ones(64), "_extra_state": torch.empty(0, dtype=torch.uint8)},
        "embedding": {"weight": torch.randn(100, 64)},
    }
    return {f"{layer}.{name}": x.clone() for layer, own in layers.items() for name, x in own.items()}


for name, recipe in {
    "hybrid": recipes.DelayedScaling(),
    "e4m3": recipes.DelayedScaling(2, recipes.Format.E4M3, 4, "most_recent"),
    "short": recipes.DelayedScaling(amax_history_len=1),
    "current": recipes.Float8CurrentScaling(),
    "mxfp8": recipes.MXFP8BlockScaling(),
}.items():
    torch.save(model(recipe), folder / f"{name}.pt")

# Earlier 2.x releases also pickled a recipe that has no state.
(folder / "stateless.pickle").write_bytes(pickle.dumps({"recipe": recipes.Float8CurrentScaling()}))

values, tensors = torch.tensor([[1.0, -2.0], [0.5, 448.0]]), {}
for code, dtype in zip(DType, (torch.float8_e4m3fn, torch.float8_e5m2), strict=True):
    data, scale = values.to(dtype).view(torch.uint8), torch.tensor([0.25])
    tensors[code.name] = te.Float8Tensor(
        (2, 2), torch.bfloat16, data=data, fp8_scale_inv=scale, fp8_dtype=te.DType.kFloat8E4M3, device="cpu"
    )
    tensors[code.name]._fp8_dtype = code
torch.save(tensors, folder / "float8.pt")
