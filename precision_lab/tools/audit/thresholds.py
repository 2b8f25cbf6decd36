"""The limits that an audit's verdict depends on, each with its reason.

An error is relative, as `Outcome.error` measures it. A format's unit roundoff is the largest relative error
of one rounding: 0.39% in bf16, 0.049% in fp16 and 6e-8 in fp32.
"""

# How wrong a result must be

# Nothing smaller is a fault, unless the caller asks for it: kernels and summation orders differ by less.
NOTICEABLE = 0.002
# Some results need more. Weight decay loses part of a weight's change on purpose, and a table of sines is
# used in sums that average its error away. A signal with five levels left has lost a third of its spread.
NOTICEABLE_FOR = {"update": 0.25, "table": 0.08, "variation": 1 / 3}
# Any sum with mixed signs does a few unit roundoffs of harm. A site that does this many is looked into.
ROUNDOFFS = 5
# A site can be a fault from this many roundoffs (five lost bits), or from COARSE in a format with few bits.
FAULTY_ROUNDOFFS = 32
# Rounding alone seldom explains this much, so it is judged more readily, and can hide a second fault.
GROSS = 0.25
# A result that is further off is never clean by default, however ordinary the rounding behind it.
LARGEST_CLEAN = 0.03

# Which site is to blame

# A culprit causes this share of the error on its own. Ten equal and independent sites would each reach it.
SHARE = 0.3
# An error stands out if it is this many times what random roundings give. Two draws can differ by about 3.
STANDS_OUT = 5
# A site that does not stand out has a format too coarse for the problem. It is a fault from this error on,
# if the code had or wanted more digits there: it narrowed an input, or widened the result.
COARSE = 0.02
# Keeping a site wide confirms it if that removes most of the error. If it does not stand out, that must be
# nearly all: the residual additions of a healthy bf16 transformer are half of its error.
MOST, NEARLY_ALL = 0.5, 0.75
# Where replays are slow, two lines are tried only if the trace gives them this share of the squared error.
# With much less, keeping them wide could not remove nearly all of it.
DOMINATES = 0.85
# An op magnifies an error if it multiplies it by this much.
MAGNIFIES = 3
# A subtraction or a phase that magnifies it by this much has wasted four bits, which a better formula saves.
WASTES = 16
# Rounding tips a few near ties in any argmax or ReLU. If a larger share changes, the ranks have merged.
NEAR_TIES = 1 / 16
# A result with fewer entries, such as a small bias's gradient, can be near zero by chance.
FEW_ENTRIES = 16
# A well-scaled quantiser clips and flushes a little too. These are about three times the rounding error of
# E4M3, of E2M1 and of coarser levels, for formats with at least that many bits.
CLIPPING_FOR_BITS = {6: 0.08, 4: 0.25, 3: 0.5, 0: 0.9}
# Ops within this many steps of a culprit, with the same harm, only repeat it.
NEARBY = 8
# A loss scale leaves this factor between the rms of a gradient and the top of the range, for its outliers.
HEADROOM = 256

# What a site does to its values

# A kernel whose error is more than this many times that of rounding its result also rounds inside.
ROUNDS_ONCE = 1.25
# An addend below this share of the sum has lost at least four bits in it.
SMALL_ADDEND = 1 / 16
# This many evenly spaced values are positions, which collide if fewer than this share stay distinct.
POSITIONS, STILL_DISTINCT = 8, 0.75
# Eigenvectors are defined, up to their signs, only if eigenvalues differ by this share of the largest.
EIGENVALUE_GAP = 1e-5
# A bound within this share of a format's largest value was chosen for the format, as T5's 65504 − 1000 is.
NEAR_THE_TOP = 0.9
# A bound this near ±1 is there to keep float32 off a pole, as in atanh(x.clamp(max=1 - 1e-6)).
NEAR_ONE = 1.1e-6

# How an error is measured

# The mean and the median of the entries' errors count for a fifth, since harmless noise raises both.
TYPICAL_WEIGHT = 1 / 5
# In looking for the op that magnifies an error, the worst twentieth of the entries counts too. Those nearest
# to zero in any normal tensor are 13 times as far off as its norm, which the weight makes up for.
WORST_ENTRIES, WORST_ENTRIES_WEIGHT = 1 / 20, 1 / 13
# An entry below the first share of the largest counts only if it vanishes, and below the second not at all.
SMALL_ENTRY, NEGLIGIBLE_ENTRY = 2.0**-12, 2.0**-21
# Entries below this stand for −∞ in a mask if all the others are ten times smaller.
MASK = -9900.0
# A gradient is measured against at least this share of all gradients' size, and a weight's change is ignored
# below the second share of the largest change. Such tensors are zero but for rounding, as a key's bias is.
SMALL_GRADIENT, SMALL_CHANGE = 0.01, 1e-3
# Entries that differ by less than this share of the largest do so through float64's own rounding.
SMALLEST_VARIATION = 1e-13
# A variation leaves out this share at each end. A few far values, like unused tokens' logits, would hide it.
OUTLIERS = 0.02
# A loop converges if its last step is this many times shorter than its middle one. What it has left to go is
# then at most this many of its last steps.
CONVERGES, STEPS_LEFT = 2, 1000
# A result is zero in exact arithmetic if the shadow shrinks it by this much, as its finer rounding would.
# Gradients and state may have passed through a square root.
RESIDUE, RESIDUE_OF_STATE = 1e-7, 1e-4
