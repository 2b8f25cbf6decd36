"""Checks the order in which the explorer ranks recipes against their effect on real models.

One tensor of one layer is quantised at a time. The effect of an input or a weight is the KL divergence of the
predictions, and that of an output gradient is the squared relative error of the parameters' gradients.
"""

import random
from collections import Counter
from itertools import combinations

import torch
import transformers
from timing import table
from transformers.pytorch_utils import Conv1D

import precision_lab as lab
from precision_lab.views.tensor.ranking import TIE

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "EleutherAI/pythia-70m": transformers.AutoModelForCausalLM,
    "google/flan-t5-small": transformers.AutoModelForSeq2SeqLM,
}
SCHEMES = ["fp8", "fp8_rowwise", "fp8_block", "mxfp8", "mxfp4", "nvfp4", "e4m3", "e5m2"]
MEASURES = "rel_error", "median_row_error", "balanced_error"
TOKENS, RANDOM_LAYERS, OUTLIER_LAYERS = 96, 5, 3
CLEARLY = 2  # times the effect


class Experiment:
    def __init__(self, name):
        self.model = MODELS[name].from_pretrained(name, dtype=torch.float32).eval()
        tokens = transformers.AutoTokenizer.from_pretrained(name)(lab.samples.text()).input_ids
        self.tokens = torch.tensor([tokens[-TOKENS:]])
        with torch.no_grad():
            self.predictions = self.run().logits.log_softmax(-1)
        self.gradients = self.backward()

    def run(self):
        return self.model(self.tokens, labels=self.tokens)

    def backward(self):
        return torch.autograd.grad(self.run().loss, list(self.model.parameters()))

    @torch.no_grad()
    def divergence(self):
        change = self.predictions - self.run().logits.log_softmax(-1)
        return float((self.predictions.exp() * change).double().sum(-1).mean())

    def gradient_error(self):
        pairs = zip(self.backward(), self.gradients, strict=True)
        return sum(
            float((got - exact).square().sum() / exact.square().sum()) for got, exact in pairs if exact.any()
        )

    def layers(self):
        """Some at random, and those whose inputs have the largest outliers."""
        peaks, head = {}, self.model.get_output_embeddings()
        layers = [
            m for m in self.model.modules() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head
        ]
        hooks = [
            layer.register_forward_pre_hook(lambda m, a: peaks.update({m: a[0].abs().max() / a[0].std()}))
            for layer in layers
        ]
        self.divergence()
        for hook in hooks:
            hook.remove()
        layers.sort(key=peaks.get, reverse=True)
        return layers[:OUTLIER_LAYERS] + random.Random(0).sample(layers[OUTLIER_LAYERS:], RANDOM_LAYERS)

    def effect(self, layer, tensor, scheme):
        """The tensor as it was, and the effect of quantising it."""
        seen = []

        def quantised(x):
            seen.append(x.detach().clone())
            return lab.quantize(seen[0], scheme).values

        if tensor == "weight":
            weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
            weight.copy_(quantised(weight))
            effect = self.divergence()
            weight.copy_(seen[0])
        elif tensor == "input":
            with layer.register_forward_pre_hook(lambda _, arguments: quantised(arguments[0])):
                effect = self.divergence()
        else:
            with layer.register_full_backward_pre_hook(lambda _, gradients: (quantised(gradients[0]),)):
                effect = self.gradient_error()
        return seen[0], effect


def score(experiment, tensor):
    """For each measure: the clear differences that it orders rightly, and its own claims that hold."""
    counts = Counter()
    for layer in experiment.layers():
        results = {scheme: experiment.effect(layer, tensor, scheme) for scheme in SCHEMES}
        errors = lab.studies.compare_schemes(results["fp8"][0], SCHEMES)
        for pair in combinations(SCHEMES, 2):
            better, worse = sorted(pair, key=lambda scheme: results[scheme][1])
            is_clear = results[worse][1] > CLEARLY * max(results[better][1], 0)
            counts["clear"] += is_clear
            for measure in MEASURES:
                low, high = errors[measure][better], errors[measure][worse]
                counts[measure, "ordered"] += is_clear and low < high
                counts[measure, "held"] += high > TIE * low
                counts[measure, "refuted"] += low > TIE * high
    return counts


def main() -> None:
    rows = []
    for name in MODELS:
        experiment = Experiment(name)
        for tensor in "input", "weight", "output gradient":
            counts = score(experiment, tensor)
            cells = [f"{counts[m, 'ordered']} / {counts[m, 'refuted']}" for m in MEASURES]
            claims = counts["balanced_error", "held"] + counts["balanced_error", "refuted"]
            rows.append([name.partition("/")[2], tensor, str(counts["clear"]), *cells, str(claims)])
    columns = ["Model", "Tensor", "Clear pairs", "Whole", "Median row", "Balanced", "Its claims"]
    table("Clear pairs ordered rightly / claims refuted", columns, rows)


if __name__ == "__main__":
    main()
