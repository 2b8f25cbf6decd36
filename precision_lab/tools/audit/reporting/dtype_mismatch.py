"""Explains an exception that comes from mixed dtypes, by saying where each operand got its dtype."""

import re
import traceback

import torch

from precision_lab.core.common.display import dtype_name
from precision_lab.core.common.trees import tensors_in
from ..recording.recorder import Failure, Recorder
from ..recording.source_locations import SourceLocation, is_user_code, statement_at
from ..recording.tape import Ref
from ..recording.tensors import is_dense
from .findings import Finding

_ABOUT_DTYPES = re.compile(
    r"dtype|scalar type|(input|weight|result|same|the) type|float(16|32|64)|fp(16|32)|bf16", re.I
)


def _failure_in_python(error: Exception) -> Failure:
    """Returns the failure of a wrapper that checks dtypes itself. Its variables stand for the operands."""
    frames = list(traceback.walk_tb(error.__traceback__))
    innermost = frames[-1][0]
    variables = list(innermost.f_locals.values())
    parameters = [list(value.parameters(False)) for value in variables if isinstance(value, torch.nn.Module)]
    user_frames = [(frame, line) for frame, line in frames if is_user_code(frame.f_code.co_filename)]
    frame, line = (user_frames or frames)[-1]
    location = SourceLocation(frame.f_code.co_filename, line, "")
    return Failure(error, innermost.f_code.co_name, tensors_in(variables + parameters), location)


def _origin(ref: Ref) -> str:
    """Returns a phrase that names the op that chose this tensor's dtype, and any promotion on the way."""
    promotion = ""
    while op := ref.writer:
        same = [read for read in op.reads if read.dtype == ref.dtype]
        if not same:
            cause = f"cast from {dtype_name(op.reads[0].dtype)}" if op.is_cast else "made"
            return f"{promotion}{cause} by {op.full_name} at {op.location}"
        widens = any(read.is_real and read.dtype.itemsize < ref.dtype.itemsize for read in op.reads)
        if widens and not promotion:
            promotion = f"promoted by {op.full_name} at {op.location} to match a tensor "
        ref = same[0]
    if ref.storage.name:
        return f"{promotion}stored as {ref.storage.role} {ref.storage.name}"
    return f"{promotion}given to the call"


def dtype_mismatch(error: Exception, recorder: Recorder) -> Finding | None:
    """Returns the finding that explains this exception, or None if it is not about dtypes."""
    if recorder.failure and recorder.failure.error is error:
        failure = recorder.failure
    else:
        failure = _failure_in_python(error)
    operands = list(filter(is_dense, failure.operands))
    if len({x.dtype for x in operands if x.is_floating_point()}) > 1 or failure is not recorder.failure:
        operands = [x for x in operands if x.is_floating_point()]
    message = str(error) or statement_at(failure.location)  # a bare assert says it in its code
    dtypes = {x.dtype for x in operands}
    if len(dtypes) < 2 or not _ABOUT_DTYPES.search(message):
        return None
    origins = dict.fromkeys(
        f"{dtype_name(x.dtype)} {tuple(x.shape)} was {_origin(recorder.ref(x))}" for x in operands
    )
    names = " or ".join(sorted(map(dtype_name, dtypes)))
    return Finding(
        "dtype_mismatch",
        failure.name,
        failure.location.module,
        failure.location.source,
        statement_at(failure.location),
        f"{message.splitlines()[0].rstrip('.')}. Of its operands, {'; '.join(origins)}.",
        f"Give the operands one dtype ({names}) where they first part, usually by casting the activation "
        "to the weight's dtype. Cast that tensor alone: positions and frequencies need their precision.",
        {"dtypes": len(dtypes)},
        backward=failure.location.backward,
        steps=[len(recorder.ops)],
    )
