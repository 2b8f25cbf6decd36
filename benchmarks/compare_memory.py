"""The peak memory of `compare` and its causes on a bf16 Llama.

With no argument it measures the process on a few tokens. With `count` it counts the live tensors of
scaled-down models on a long input, and scales the peak up again.
"""

import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from timing import table
from transformers import AutoConfig, AutoModelForCausalLM

import precision_lab as lab

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from harness.live_tensors import llama_peaks

# Llama with random weights: the width, the blocks and the vocabulary.
SHAPES = {"2.6B, untied": (2560, 28, 65536), "0.16B, tied": (576, 30, 49152)}


def peak(name: str, gradients: bool) -> list[str]:
    """The model is included, and so are the activations of 16 tokens."""
    width, blocks, words = SHAPES[name]
    sizes = {
        "hidden_size": width,
        "intermediate_size": width * 7 // 2 // 32 * 32,
        "num_hidden_layers": blocks,
    }
    heads = {
        "num_attention_heads": width // 64,
        "num_key_value_heads": 1,
        "tie_word_embeddings": "untied" not in name,
    }
    ids = torch.randint(64, (1, 16))
    batches, process = [{"input_ids": ids, "labels": ids}], psutil.Process()

    def made(**settings: int) -> torch.nn.Module:
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model("llama", **settings), dtype=torch.bfloat16
        )

    tiny = made(
        hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=1, vocab_size=64
    )
    len(lab.compare(tiny, batches, ["mxfp8"]).causes)  # loads the kernels and the libraries
    start, highest = process.memory_info().rss, [0]

    def watch() -> None:
        while True:
            highest[0] = max(highest[0], process.memory_info().rss)
            time.sleep(0.002)

    model = made(**sizes, **heads, vocab_size=words).eval()
    size = sum(p.nbytes for p in model.parameters())
    threading.Thread(target=watch, daemon=True).start()
    comparison = lab.compare(model, batches, ["mxfp8"], gradients=gradients)
    ratios = [(highest[0] - start) / size]
    len(comparison.causes)
    return [f"{size / 1e9:.2f}", *(f"{ratio:.2f}×" for ratio in (*ratios, (highest[0] - start) / size))]


def counted() -> Iterator[list[str]]:
    llama_peaks("1B", 16, gradients=True)  # compiling the kernels leaves tensors in reference cycles
    for name in "1B", "8B":
        for gradients in False, True:
            yield [name, str(gradients), *(f"{gb:.1f}" for gb in llama_peaks(name, 8, gradients))]


if __name__ == "__main__":
    if sys.argv[1:] == ["count"]:
        table("Live tensors at 2,048 tokens, GB", ["Llama", "Gradients", "`compare`", "`causes`"], counted())
    elif len(sys.argv) > 1:
        print("|".join(peak(sys.argv[1], sys.argv[2] == "True")))
    else:
        cases = [[name, str(gradients)] for name in SHAPES for gradients in (True, False)]
        table(
            "Peak memory ÷ the model's size",
            ["Llama", "Gradients", "Size, GB", "`compare`", "And `causes`"],
            (
                [
                    *case,
                    *subprocess.check_output([sys.executable, __file__, *case], text=True).strip().split("|"),
                ]
                for case in cases
            ),
        )
