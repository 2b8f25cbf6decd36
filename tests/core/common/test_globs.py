"""What a glob matches and which of several wins, against answers worked out from docs/guides/models.md."""

import itertools

import pytest

from precision_lab.core.common.globs import by_precedence, covers, matches


@pytest.mark.parametrize(
    ("glob", "name", "is_match", "is_covered"),
    [
        ("layers.1", "layers.1", True, True),
        ("layers.1", "layers.1.mlp.up", False, True),
        ("layers.1", "layers.10", False, False),
        ("layers.1", "layers", False, False),
        ("mlp", "layers.1.mlp", False, False),
        ("*", "", True, True),  # the model itself
        ("*.mlp", "layers.1.mlp", True, True),  # a star crosses dots
        ("*.mlp", "layers.1.mlp.up", False, True),
        ("*.mlp", "layers.1.mlp_norm", False, False),
        ("layers.?", "layers.7", True, True),
        ("layers.?", "layers.17", False, False),
        ("layers.[01]", "layers.1.mlp", False, True),
        ("layers.[01]", "layers.2", False, False),
        ("heads[0]", "heads[0]", True, True),
        ("a.b", "a_b", False, False),
        ("Head", "head", False, False),
    ],
)
def test_what_a_glob_matches_and_covers(glob, name, is_match, is_covered):
    assert matches(glob, name) == is_match
    assert covers(glob, name) == is_covered


def test_the_most_literal_characters_win_in_any_order():
    ranked = ["layers.1.mlp", "layers.1", "*.*.*.mlp*", "*.up", "*"]  # 12, 8, 6, 3 and 0 of them
    for globs in itertools.permutations(ranked):
        assert by_precedence(globs) == ranked


def test_the_later_glob_wins_a_tie():
    assert by_precedence(["ab*", "*cd", "*", "e*f*"]) == ["e*f*", "*cd", "ab*", "*"]


@pytest.mark.parametrize("wildcard", ["layers.[01]", "layers.?", "layers.[!2-9]"])
def test_a_wildcard_for_one_character_ranks_between_a_name_and_a_star(wildcard):
    ranked = ["layers.1", wildcard, "layers.*"]
    for globs in itertools.permutations(ranked):
        assert by_precedence(globs) == ranked
