"""`precision-lab checkpoint`."""

import argparse
from typing import Any

from precision_lab.tools.checkpoints.check import check_checkpoint


def add_command(commands: Any) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(
        "checkpoint",
        help="find stale FP8 scales in a checkpoint",
        description="Compares Transformer Engine's saved scales with the weights beside them, and runs "
        "nothing from the file. Exits with 1 if anything is flagged, and with 3 if nothing could be judged.",
    )
    command.add_argument("path", metavar="PATH", help="a file or a folder")
    command.add_argument("other", metavar="PATH", nargs="?", help="a second one, to show what changed")
    return command


def run(options: argparse.Namespace) -> int:
    report = check_checkpoint(options.path, options.other)
    print(report)
    if report.findings:
        return 1
    return 0 if report.is_conclusive else 3
