"""A product that is decided once for its recipe, shapes and device, and is then only replayed.

A `Program` is called with both operands, the addend and each cast's `CastInputs`. It returns
left @ rightᵀ + addend, and what it keeps of the left operand. Where its `kept_form` is another program's
`left_form`, that one can take this as `kept`, in place of casting the transpose. If the right operand is a
weight, `weights` is a `WeightCache` and the weight's name in it.

A program's `backend`, `kernel` and `why_emulated` are as in `Computed`.
"""
