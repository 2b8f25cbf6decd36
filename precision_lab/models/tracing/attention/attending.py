"""Attention as a tracer hands it over, and what a handler supplies to compute it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from precision_lab.core.ops.attention.casting import Caster
from precision_lab.core.ops.attention.products import Products


class CallCaster(Caster, ABC):
    """The casts and products of one call of attention."""

    @property
    @abstractmethod
    def products(self) -> Products: ...

    @property
    @abstractmethod
    def drops_unseen_keys(self) -> bool:
        """Whether keys that no query sees are kept from setting a scale."""

    @abstractmethod
    def during_backward(self) -> AbstractContextManager[None]: ...


class Attending(NamedTuple):
    """Attention that a model is about to compute. Its tensors have the five axes of `AttentionArguments`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    compute: Callable[[CallCaster, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
    restore: Callable[[torch.Tensor], torch.Tensor]  # to the form that the original call would have returned
    shape: tuple[int, ...]  # of what `compute` returns
    flops: int

    @property
    def inputs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.q, self.k, self.v
