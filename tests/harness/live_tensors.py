"""Counts the bytes of the live tensors, which is what a GPU's allocator reports."""

import gc
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import precision_lab as lab
from precision_lab.core.common.trees import tensors_in
from precision_lab.models.tracing.widening import stored

# The width, the MLP's width, the blocks, and whether the head is tied.
LLAMAS = {"1B": (2048, 8192, 16, True), "8B": (4096, 14336, 32, False)}


class LiveTensors(TorchDispatchMode):
    """Follows each storage from the first op that reads or writes it until it is freed."""

    def __init__(self):
        super().__init__()
        self._sizes, self._live, self._peak = {}, 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for x in tensors_in([args, result]):
            storage = stored(x).untyped_storage()
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self._live += storage.nbytes()
                weakref.finalize(storage, self._freed, id(storage))
        self._peak = max(self._peak, self._live)
        return result

    def _freed(self, key):
        self._live -= self._sizes.pop(key)

    def peak_of(self, call):
        """Returns the call's result and its peak. What it leaves in reference cycles stays counted."""
        gc.collect()
        gc.disable()
        try:
            with self:
                self._peak = self._live
                return call(), self._peak
        finally:
            gc.enable()


def llama_peaks(name, shrink, gradients, recipes=("fp8", "nvfp4")):
    """Returns the peaks of `compare` and of `causes` in GB, for a bf16 Llama on 2,048 tokens.

    The widths, the vocabulary and the tokens are divided by `shrink`, so every large tensor is smaller by
    its square. The peaks include the model, and are scaled up again.
    """
    import transformers

    width, mlp, blocks, is_tied = LLAMAS[name]
    config = transformers.LlamaConfig(
        hidden_size=width // shrink,
        intermediate_size=mlp // shrink,
        vocab_size=128256 // shrink,
        num_hidden_layers=blocks,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=is_tied,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids, live = torch.randint(config.vocab_size, (1, 2048 // shrink)), LiveTensors()
    batches = [{"input_ids": ids, "labels": ids}]
    comparison, first = live.peak_of(lambda: lab.compare(model, batches, recipes, gradients=gradients))
    _, second = live.peak_of(lambda: comparison.causes)
    return first * shrink**2 / 1e9, second * shrink**2 / 1e9
