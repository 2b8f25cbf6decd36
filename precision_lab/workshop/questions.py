"""The lessons' predictions. Each answer has its reply, and the right one's starts with "Yes"."""

QUESTIONS = {
    "number_line": (
        "bf16 and fp16 both have 16 bits. Which can store both 257 and 70,000, at least roughly?",
        {
            "fp16": "No. It holds 257 exactly, but ends at 65,504, so 70,000 becomes infinity.",
            "bf16": "Yes, but only roughly: they become 256 and 70,144. It trades mantissa bits for range.",
            "Both": "No. One of them overflows. Type 70000 into the box above, and try each.",
        },
    ),
    "updates": (
        "The weight is 1.0 and each step is 0.0001. How many bf16 steps does it take to move it?",
        {
            "About 40, once they add up to one spacing": (
                "No. Nothing remembers them: each is rounded away alone."
            ),
            "It never moves": (
                "Yes. Each sum is nearer to 1.0 than to its neighbour, so each time it is 1.0 again."
            ),
            "One, since bf16 can store 0.0001": "No. It can store the step, but not the sum.",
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
            "No single one": "Yes. It takes an independent oracle and a relative tolerance together.",
        },
    ),
    "tensor_cores": (
        "The same FP8 product runs on an H100 and a B200, both with fp32 output. Do the results agree?",
        {
            "Yes, bit for bit": (
                "No. The dtype says how the sum is stored, not how many bits each addition keeps."
            ),
            "To fp32's rounding": "No. The gap is far larger. Look at the right end of the lines.",
            "No, and the gap grows with K": (
                "Yes. The H100 truncates each addition, and those losses all point one way."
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
        "Under one E2M1 scale, this tensor's relative error is under 4%. Is it well quantised?",
        {
            "Yes, that is close to FP8": (
                "No. A few outliers make up nearly all of the norm, and they are all that is left."
            ),
            "No, most rows are gone": "Yes. The median row is entirely zero. A norm sees only the outliers.",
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
        "A result is wrong. Where do you expect to find the op that is to blame?",
        {
            "At the first NaN": "No. There may be none, and where there is one, the loss came earlier.",
            "At the op with the largest error": "No. That op usually only magnifies what it was given.",
            "Earlier, at an op that looks accurate": (
                "Yes. It rounded correctly, and dropped what a later op needs."
            ),
        },
    ),
}
