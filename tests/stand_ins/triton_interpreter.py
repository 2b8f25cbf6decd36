"""Makes Triton's interpreter quicker, and right where it differs from a GPU."""

import dataclasses

import numpy as np
import pytest
import torch

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}
BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


def _speed_up(interpreter, monkeypatch):
    """The interpreter scans Triton's whole language at each call of a helper, which is most of its time."""
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def fresh_launch(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    # Only a debug run reads the checks for overflow, which take a third of the rest.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", fresh_launch)


def _converted(data, source, target, _=None):
    """The bits of an IEEE conversion. The interpreter's own truncates, and loses NaN and subnormals."""
    bits = torch.from_numpy(np.array(data).view(f"u{data.itemsize}"))
    result = bits.view(DTYPES[source.name]).to(DTYPES[target.name])
    return result.view(BITS[result.itemsize]).numpy()


def _correct(interpreter, monkeypatch):
    dot, patch_tensor = interpreter.InterpreterBuilder.create_dot, interpreter._patch_lang_tensor

    def dot_of_numbers(builder, a, b, *rest):  # it would multiply a bfloat16's bits
        return dot(builder, *(builder.cast_impl(x, interpreter.tl.float32) for x in (a, b)), *rest)

    def with_index(tensor, scope):  # `range` needs it, and NumPy no longer gives it for an array of one
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: x.handle.data.item())

    monkeypatch.setattr(interpreter, "_convert_float", _converted)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot_of_numbers)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_index)


def prepare_interpreter(monkeypatch):
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    _speed_up(interpreter, monkeypatch)
    _correct(interpreter, monkeypatch)
