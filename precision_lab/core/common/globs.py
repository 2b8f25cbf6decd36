"""What a glob matches, and which of several wins."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(glob: str, name: str) -> bool:
    """Returns whether the glob stands for this name. A name with brackets in it also stands for itself."""
    return name == glob or fnmatchcase(name, glob)


def covers(glob: str, name: str) -> bool:
    """Returns whether the glob stands for this module, or for one that holds it."""
    return matches(glob, name) or fnmatchcase(name, f"{glob}.*")


def _specificity(glob: str) -> tuple[int, int]:
    """Returns how many characters the glob spells out, and how many it leaves to `?` or a set like `[01]`."""
    literal, wildcards = re.subn(r"\?|\[.+?\]", "", glob.replace("*", ""))
    return len(literal), wildcards


def by_precedence(globs: Iterable[str]) -> list[str]:
    """Returns the globs with the winner first: the more specific, and of equals the later."""
    return sorted(globs, key=_specificity)[::-1]
