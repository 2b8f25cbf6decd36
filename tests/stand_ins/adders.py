"""How stand-in cards add. It follows docs/reference/hardware.md, and shares no code with the library."""

from dataclasses import dataclass, field

import numpy as np

# Products in a step, fraction bits kept in alignment, and fraction bits of the sum.
V100 = {"fp16": (4, 23, 23)}
T4 = {"fp16": (8, 24, 23)}
A100 = {"fp16": (8, 24, 23), "bf16": (8, 24, 23), "tf32": (4, 24, 23)}
ADA = A100 | {"fp8": (16, 13, 13)}
H100 = {"fp16": (16, 25, 23), "bf16": (16, 25, 23), "tf32": (8, 25, 23), "fp8": (32, 13, 13)}
B200 = H100 | {"fp8": (32, 25, 23), "mxfp8": (32, 25, 23)}


def exponents(x, lowest):
    return np.where(x == 0, -999, np.maximum(np.frexp(x)[1] - 1, lowest))


def cut(x, exponent):
    return np.ldexp(np.trunc(np.ldexp(x, -exponent)), exponent)


@dataclass
class Adder:
    """A card's tensor cores, and what its library does with them. A kind with no core is added exactly."""

    cores: dict = field(default_factory=dict)
    interval: int = 128  # of the split accumulator
    split_k: int = 1
    backwards: bool = False  # takes the tiles of K from last to first
    always_fast: bool | None = None  # ignores what it is asked for

    def __call__(self, kind, a, b, fast=True, lowest=(-126, -126)):
        """a @ bᵀ, for float64 arrays. Their subnormals are aligned by the exponents in `lowest`."""
        if kind not in self.cores:
            return a @ b.T
        (a, rows), (b, columns) = (np.unique(x, axis=0, return_inverse=True) for x in (a, b))
        fast = fast if self.always_fast is None else self.always_fast
        length = -(-a.shape[1] // (128 * self.split_k)) * 128
        if not fast and self.cores[kind][2] < 23:
            length = self.interval
        total = np.zeros((len(a), len(b)), np.float32)
        for part in self._sums(self.cores[kind], *(self._runs(x, length) for x in (a, b)), lowest):
            total += part
        return total[rows.ravel()][:, columns.ravel()].astype(np.float64)

    def _runs(self, x, length):
        """Runs × rows × K. Each run has an accumulator of its own."""
        x = np.pad(x, ((0, 0), (0, -x.shape[1] % 128)))
        if self.backwards:
            x = x.reshape(len(x), -1, 128)[:, ::-1].reshape(x.shape)
        return np.pad(x, ((0, 0), (0, -x.shape[1] % length))).reshape(len(x), -1, length).swapaxes(0, 1)

    @staticmethod
    def _sums(core, a, b, lowest):
        terms, fraction_bits, sum_bits = core
        total = np.zeros((len(a), a.shape[1], b.shape[1]))
        a, b = a[:, :, None], b[:, None]
        powers_a, powers_b = exponents(a, lowest[0]), exponents(b, lowest[1])
        for start in range(0, a.shape[-1], terms):
            step = np.s_[..., start : start + terms]
            top = np.maximum((powers_a[step] + powers_b[step]).max(-1), exponents(total, -126))
            unit = np.maximum(top, -200) - fraction_bits
            total = cut(total, unit) + cut(a[step] * b[step], unit[..., None]).sum(-1)
            total = cut(total, exponents(total, -126) - sum_bits)
        return total.astype(np.float32)
