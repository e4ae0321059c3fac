"""Comments on the magics' lines."""

import pytest

from allranks.frontends.magics import grammar


@pytest.mark.parametrize(
    ("line", "expression"),
    [
        ("x  # the batch", "x"),
        ("x#it's sharded", "x"),
        ("table['#', \"a # b\"]  # 'two' keys", "table['#', \"a # b\"]"),
        (r"table['it\'s #1']", r"table['it\'s #1']"),
        ("# all arrays", ""),
    ],
)
def test_a_comment_is_no_part_of_an_expression(line, expression):
    assert grammar.EXPRESSION.read(line).expression == expression


def test_a_tolerance_in_a_comment_does_not_count():
    flags = grammar.COMPARE.read("x --atol 0.1  # or --rtol 0.5")
    assert (flags.expression, flags.atol, flags.rtol) == ("x", 0.1, 0.0)


@pytest.mark.parametrize(("line", "path"), [("run#2", "run#2"), ("run #2", "run"), ("'run #2'  # it's new", "run #2")])
def test_among_words_a_comment_begins_only_at_the_start_of_one(line, path):
    assert grammar.SAVE.read(line).path == path
