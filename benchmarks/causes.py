"""How much keeping `compare`'s five named layers wide removes, beside the best five by brute force."""

import sys
import time
from collections.abc import Iterator

import torch
import transformers
from timing import machine, table

import precision_lab as lab

MODELS = {
    "distilbert/distilgpt2": "CausalLM",
    "distilbert/distilbert-base-uncased": "MaskedLM",
    "google-t5/t5-small": "Seq2SeqLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "CausalLM",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "CausalLM",
}
TOKENS = 128


def rows(names: list[str]) -> Iterator[list[str]]:
    for name in names:
        model = getattr(transformers, f"AutoModelFor{MODELS[name]}").from_pretrained(
            name, dtype=torch.float32
        )
        ids = transformers.AutoTokenizer.from_pretrained(name)(
            lab.samples.text(), return_tensors="pt"
        ).input_ids
        batch = {"input_ids": ids[:, :TOKENS], "labels": ids[:, :TOKENS]}
        comparison = lab.compare(model, [batch], ["nvfp4", "mxfp8"], gradients=False)
        start = time.perf_counter()
        causes, seconds = comparison.causes, time.perf_counter() - start
        for recipe in ["nvfp4"] if "granite" in name else ["nvfp4", "mxfp8"]:  # each takes it ten minutes
            layers, whole = causes.layer[causes.recipe == recipe].tolist(), comparison.summary.kl[recipe]
            worst = sorted(layers, key=lambda layer: comparison.keep_wide(recipe, layer).kl)[:5]
            named, best = (comparison.keep_wide(recipe, five).kl for five in (layers[:5], worst))
            figures = (f"{kl:.3g}" for kl in (whole, named, best))
            yield [
                name.split("/")[1],
                recipe,
                *figures,
                f"{(whole - named) / (whole - best):.0%}",
                f"{seconds:.1f}",
            ]


if __name__ == "__main__":
    print(machine("cpu"))
    table(
        "The KL with five layers wide",
        ["Model", "Recipe", "None", "The named five", "By brute force", "Share of its gain", "`causes`, s"],
        rows([name for name in MODELS if any(word in name for word in sys.argv[1:] or [""])]),
    )
