"""The `precision-lab` command."""

import argparse
from collections.abc import Sequence

import torch

from . import checkpoint, notebooks, train, verify


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="precision-lab", description="Tools for low-precision training.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    notebooks.add_commands(commands)
    for module in checkpoint, verify, train:
        command = module.add_command(commands)
        if module is not checkpoint:
            command.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, if there is one")
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    options.fail = commands.choices[options.command].error
    if "device" in options:
        if options.device == "cuda" and not torch.cuda.is_available():
            options.fail("torch sees no CUDA device")
        options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return int(options.run(options))
    except (ValueError, OSError, MemoryError) as error:
        return int(options.fail(str(error)))
    except KeyboardInterrupt:
        return 130
