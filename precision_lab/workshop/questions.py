"""The lessons' predictions. Each answer has its reply, and the right one's starts with "Yes"."""

from IPython.display import HTML

from precision_lab.core.common.errors import require_choice
from .cards import question_card

QUESTIONS = {
    "number_line": (
        "bf16 and fp16 both have 16 bits. Which can store both 257 and 70,000, at least roughly?",
        {
            "fp16": "No. It holds 257 exactly, but ends at 65,504, so 70,000 becomes infinity.",
            "bf16": "Yes, but only roughly: they become 256 and 70,144. It trades mantissa bits for range.",
            "Both": "No. One of them overflows. Store 70000 in each of them, above.",
        },
    ),
    "updates": (
        "fp16 has 3 more mantissa bits than bf16. What do steps of 0.0001 do to a weight kept in fp16?",
        {
            "It still never moves": (
                "Yes. Each sum is still nearer to 1.0 than to its neighbour, so it is 1.0 again."
            ),
            "It moves once the steps add up to a spacing": (
                "No. Nothing remembers them. Each is rounded away alone."
            ),
            "It follows the exact line": "No. fp16 can store the step, but not the sum.",
        },
    ),
    "accumulator": (
        "The old test passed. Which one change would have made it fail?",
        {
            "Inputs from randn, not rand": "No. The fault is there with both, and hidden with both.",
            "A float64 oracle": (
                "Not alone. The tolerance is larger than the gradient, so even zeros would pass."
            ),
            "A tolerance relative to the gradient": (
                "Not alone. The oracle has the same defect, so the two agree."
            ),
            "No single one": (
                "Yes. It takes an independent oracle and a relative tolerance together. The upstream report "
                "blames rand for shrinking the fault, but its large logits make the error larger."
            ),
        },
    ),
    "tensor_cores": (
        "Every product here is positive. What do mixed signs do to the H100's error?",
        {
            "It grows, by cancellation": (
                "No. That would be so if its errors were random. Turn on Mixed signs above, and look."
            ),
            "It shrinks a lot": (
                "Yes. The sum stays small, so fewer bits fall off, and the losses no longer point one way."
            ),
            "Nothing: the output is fp32": (
                "No. The dtype says how the sum is stored, not how many bits an addition keeps."
            ),
        },
    ),
    "amax": (
        "Which hurts more: a recorded amax that is 10 times too small, or 10 times too large?",
        {
            "Too small": (
                "Yes. Everything above it is clipped. Too large costs almost "
                "nothing, as floats have range to spare."
            ),
            "Too large": (
                "No. That is true of integers. A float keeps its relative precision until it turns subnormal."
            ),
            "They are alike": "No. Move the loaded std either side of 0.02, and compare.",
        },
    ),
    "blocks": (
        "Give each row a scale of its own. Is that enough for E2M1?",
        {
            "It is: the outliers are all in one row": (
                "No. Every row has smaller outliers of its own. Try it above."
            ),
            "It is better, but half the values still vanish": (
                "Yes. E2M1's largest value is only 12 times its smallest."
            ),
            "It changes nothing": "No. The other rows no longer share the outlier's scale.",
        },
    ),
    "inputs": (
        "One ingredient of RoPE is rounded to bf16. Which does the least harm?",
        {
            "The positions, since they are whole numbers": "No. Above 256, neighbours share a value.",
            "The frequencies, since they are at most 1": (
                "No. Their small error is multiplied by the position."
            ),
            "cos and sin": "Yes. Nothing magnifies their rounding, though a kernel may refuse the dtype.",
        },
    ),
    "presets": (
        "You pass --precision fp8 --dtype fp16. What should happen?",
        {
            "The preset wins": "No. Then a flag that you typed does nothing, and nothing tells you.",
            "FP8 is turned off": (
                "No. The dtype says how tensors are held between products, not how they are multiplied."
            ),
            "Both apply, with a notice": (
                "Yes. The products stay FP8, and the parameters and outputs are fp16."
            ),
        },
    ),
    "mysteries": (
        "A result is wrong. Which rule always leads to the op that is to blame?",
        {
            "Take the first op that gives an infinity or a NaN": (
                "Not always. That does find an overflow, but many wrong results have neither."
            ),
            "Take the op at which the error jumps most": (
                "Not always. That is often the one, but it may only show what an earlier op lost."
            ),
            "Neither: each gives only a suspect": (
                "Yes. Both are good first guesses. Compute the suspect in a wider format, and see whether "
                "the result recovers."
            ),
        },
    ),
    "long_context": (
        "Give each token of Q and K a scale of its own, and each channel of V. What becomes of the H100's "
        "error at the longest context?",
        {
            "Most of it goes": (
                "No. That cures outliers, and there are none here. Turn on Finer scales above, and look."
            ),
            "It hardly changes": (
                "Yes. The B200 gets the very same FP8 numbers, so the casts are not at fault. The sum is. "
                "Scales for blocks of keys do help, but only because applying them promotes the sum."
            ),
            "It soars, as the larger numbers overflow the sum": (
                "No. The sum has the range of fp32, and nothing overflows. Turn on Finer scales above."
            ),
        },
    ),
}


def predict(topic: str) -> HTML:
    require_choice("question", topic, QUESTIONS)
    return HTML(question_card("Predict, then click your answer.", *QUESTIONS[topic]))
