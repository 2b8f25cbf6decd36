"""Recipes: which cast each operand of a linear layer's three products gets."""

from .definition import DTYPES, OPERANDS, RECIPE_VERSION, Notice, Product, Recipe
from .presets import RECIPES, RecipeLike, is_one_recipe, name_if_preset, named_recipes, recipe, recipe_code

__all__ = [
    "DTYPES",
    "OPERANDS",
    "RECIPES",
    "RECIPE_VERSION",
    "Notice",
    "Product",
    "Recipe",
    "RecipeLike",
    "is_one_recipe",
    "name_if_preset",
    "named_recipes",
    "recipe",
    "recipe_code",
]
