"""Saving text and tables without ever leaving a half-written file."""

import os
import secrets
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas


def save_text(path: str | Path, text: str) -> Path:
    """Returns the path, after writing the text to it. If writing fails, an existing file stays as it was."""
    path = Path(path).expanduser()
    path = path.resolve() if path.is_symlink() else path
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot save to {path}: give a file in a folder that exists.")
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        draft.write_bytes(text.encode())
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    except OSError as error:
        raise OSError(error.errno, f"Cannot save {path}: {error.strerror or error}") from None
    finally:
        draft.unlink(missing_ok=True)
    return path


def save_csv(table: "pandas.DataFrame", path: str | Path) -> Path:
    """Returns the path, after saving the table there as CSV.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    import pandas

    safe = pandas.DataFrame(table).map(as_text).rename(index=as_text, columns=as_text)
    safe = safe.rename_axis(index=as_text, columns=as_text)
    has_default_index = safe.index.names == [None] and safe.index.dtype.kind == "i"
    return save_text(
        path, "\ufeff" + safe.to_csv(index=not has_default_index)
    )  # Excel reads UTF-8 only after a BOM
