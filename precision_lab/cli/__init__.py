"""The `precision-lab` command."""

import argparse
from collections.abc import Sequence

import torch

from . import checkpoint, train, verify


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="precision-lab", description="Tools for low-precision training.")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in verify, train, checkpoint:
        command = module.add_command(commands)
        if module is not checkpoint:
            command.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, if there is one")
        command.set_defaults(run=module.run, fail=command.error)
    options = parser.parse_args(arguments)
    if "device" in options:
        if options.device == "cuda" and not torch.cuda.is_available():
            options.fail("torch sees no CUDA device")
        options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return int(options.run(options))
    except (ValueError, OSError) as error:
        return int(options.fail(str(error)))
