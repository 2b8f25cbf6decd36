"""Saving."""

import os
import secrets
from pathlib import Path


def save_text(path: str | Path, text: str) -> Path:
    """Writes the whole file, or leaves what was there."""
    path = Path(path).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot save to {path}: give a file in a folder that exists.")
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        draft.write_text(text, "utf-8")
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    return path
