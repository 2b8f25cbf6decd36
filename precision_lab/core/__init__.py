"""The small library, complete in itself. Each part imports only those before it.

`formats` and `hardware` are data. `kernels` has the arithmetic, and the loops that run it. `ops` checks a
cast, a product or attention, and measures it. `backends` chooses what computes it, so `quantize` and `gemm`
begin there. `recipes` says which cast each operand of a layer gets.

To read it, start with `formats.py`, `kernels/maths/arithmetic.py` and `ops/casts/scheme.py`.
"""
