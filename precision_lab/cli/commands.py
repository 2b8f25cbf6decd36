"""Reads the command line, and runs the command that it names."""

import argparse
import os
import sys
from collections.abc import Sequence

import torch

from precision_lab.core.common.errors import error_text
from precision_lab.core.ops.default_device import choose_device, require_device
from . import checkpoint, notebooks, train, verify


def _gpu_of_this_rank() -> str:
    if "LOCAL_RANK" not in os.environ:
        return "cuda"
    last_rank = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
    if last_rank >= torch.cuda.device_count():
        # With too few GPUs every rank tries one that is missing, so that all come to the same answer.
        return f"cuda:{last_rank}"
    return f"cuda:{os.environ['LOCAL_RANK']}"


def _enter_device(name: str | None) -> str:
    """Returns "cuda" or "cpu", with the chosen GPU made current. Under torchrun each rank has its own."""
    gpu = _gpu_of_this_rank()
    if name is None:
        device, explanation = choose_device(gpu)
        print(explanation, file=sys.stderr)
    else:
        device = require_device(gpu if name == "cuda" else name, f"--device {name}")
    if device.index is not None:
        torch.cuda.set_device(device)
    return device.type


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status of the command that `arguments` name. They default to the command line."""
    parser = argparse.ArgumentParser(prog="precision-lab", description="Tools for low-precision training.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    notebooks.add_commands(commands)
    for module in checkpoint, verify, train:
        command = module.add_command(commands)
        if module is not checkpoint:
            command.add_argument(
                "--device", choices=["cpu", "cuda"], help="default: cuda, if kernels run on it"
            )
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    fail = commands.choices[options.command].error  # prints the command's usage, and exits with 2
    try:
        if "device" in options:
            options.device = _enter_device(options.device)
        return int(options.run(options))
    except (ValueError, OSError, MemoryError) as error:
        return int(fail(error_text(error)))
    except KeyboardInterrupt:
        return 130
