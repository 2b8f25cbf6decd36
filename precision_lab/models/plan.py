"""Which recipe each module gets."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from ..recipes import Delayed, Recipe, RecipeLike, recipe

PlanLike = RecipeLike | Mapping[str, RecipeLike]


def matches(glob: str, name: str) -> bool:
    """A glob covers the modules that it names and everything inside them."""
    return name == glob or fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")


def require_matches(globs: Collection[str], names: Collection[str]) -> None:
    for glob in globs:
        if not any(matches(glob, name) for name in names):
            some = ", ".join([name for name in names if name][:8])
            raise ValueError(f"{glob!r} matches no module. The model's modules begin: {some}.")


class Plan:
    """Where globs overlap, the one with the most literal characters wins, and then the later one."""

    def __init__(self, plan: PlanLike, names: Collection[str]) -> None:
        globs = plan if isinstance(plan, Mapping) else {"*": plan}
        require_matches(globs, names)
        self.recipes = {glob: recipe(value) for glob, value in globs.items()}
        self._order = sorted(self.recipes, key=lambda glob: len(glob) - glob.count("*"))[::-1]
        self._found: dict[str, Recipe | None] = {}

    @property
    def has_delayed_scaling(self) -> bool:
        return any(isinstance(cast, Delayed) for each in self.recipes.values() for _, _, cast in each.casts())

    def __getitem__(self, name: str) -> Recipe | None:
        if name not in self._found:
            self._found[name] = next(
                (self.recipes[glob] for glob in self._order if matches(glob, name)), None
            )
        return self._found[name]
