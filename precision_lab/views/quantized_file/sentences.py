"""What the view of a quantised file says: how the file ranks, and what that leaves out."""

from precision_lab.core.common.display import counted, listed, number, percent
from ..tensor.ranking import TIE
from .numbers import FileComparison


def _matrices(count: int) -> str:
    return counted(count, "matrix", "matrices")


def verdict(comparison: FileComparison, of: str) -> str:
    """Returns how the file fares against the schemes of its width, on the layer or the format `of`."""
    summary, layers = comparison.summary(of), comparison.layers
    file, schemes = summary.iloc[0], summary.iloc[1:]
    cost = f"at {number(file.bits_per_value)} bits a value, with a balanced error of {percent(file.error)}"
    if of in layers.index:
        story = f"The file stores {of} as {layers.format[of]} {cost}."
    else:
        errors = layers.error[layers.format == of]
        spread = f" at the median, and {percent(errors.max())} at most" if len(errors) > 1 else ""
        story = f"The file stores {counted(len(errors), 'measured layer')} as {of} {cost}{spread}."
    width = f"{number(file.element_bits)}-bit"
    peers = schemes.error[schemes.element_bits == file.element_bits].dropna()
    if peers.empty:
        return f"{story} There is no {width} scheme here to hold it against."
    best = f"{peers.idxmin()} at {percent(peers.min())}"
    if peers.min() > TIE * file.error:
        return f"{story} That is less than under any {width} scheme here, of which the best is {best}."
    if file.error <= TIE * peers.min():
        return f"{story} That ties with the best {width} scheme here, {best}."
    return f"{story} That is more than under the best {width} scheme here, {best}."


def coverage(comparison: FileComparison) -> str:
    """Returns the share of the original that was measured, and what is left out."""
    parts = []
    if waiting := len(comparison.waiting):
        parts.append(f"{_matrices(waiting)} not measured yet")
    if comparison.not_compared:
        parts.append(f"{counted(len(comparison.not_compared), 'tensor')} not compared")
    if comparison.kept_wide:
        parts.append(f"{_matrices(len(comparison.kept_wide))} found unquantised")
    rest = f", with {listed(parts)}" if parts else ""
    return f"This covers {percent(comparison.coverage)} of the values in the original's matrices{rest}."


def cautions(comparison: FileComparison) -> str:
    """Returns the reasons why the errors may be more than the cost of rounding, or "" if there are none."""
    layers, sentences = comparison.layers, []
    if comparison.original.encodings:
        sentences.append(
            "The original is quantised too, so these errors are against its dequantised weights."
        )
    if count := layers.is_rescaled.sum():
        sentences.append(
            f"A factor for each row and column was fitted and taken out of {counted(count, 'layer')}, "
            "which the file has rescaled, as SmoothQuant and AWQ do."
        )
    if count := layers.is_far_off.sum():
        sentences.append(
            f"The error of {counted(count, 'layer')}, marked ×, is far above the schemes'. The cause can be "
            "coarser blocks, strong smoothing, a rotation, another original, or a misread layout."
        )
    return " ".join(sentences)
