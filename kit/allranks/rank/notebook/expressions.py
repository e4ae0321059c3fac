"""The expressions of `%ranks shapes`, `compare` and `pull`: their parts, and the variables that they see."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from allranks.errors import AllranksError


def parse(expression: str) -> ast.expr:
    try:
        return ast.parse(expression.strip(), mode="eval").body
    except SyntaxError as error:
        raise AllranksError(f"SyntaxError: {error.msg}") from None


def parts(expression: str) -> dict[str, ast.expr]:
    """Split an expression into named parts. `a, b` gives `a` and `b`, which read well and may each fail alone."""
    tree = parse(expression)
    if isinstance(tree, ast.Tuple | ast.List):
        is_unpacking = any(isinstance(item, ast.Starred) for item in tree.elts)
        if not is_unpacking:
            return {ast.unparse(item): item for item in tree.elts}
    if isinstance(tree, ast.Dict):
        labels = [str(key.value) for key in tree.keys if isinstance(key, ast.Constant)]
        if len(labels) == len(tree.keys):
            return dict(zip(labels, tree.values))
    return {ast.get_source_segment(expression.strip(), tree) or expression: tree}


class Namespace:
    """The globals, and before them the local variables of the functions in which the last cell failed."""

    def __init__(self, global_variables: dict[str, object], failing: dict[str, object]) -> None:
        self._globals, self._failing = global_variables, failing

    def evaluate(self, tree: ast.expr) -> object:
        # Comprehensions see only eval's globals, so the locals must be among them.
        variables = {"globals": lambda: self._globals} | self._globals | self._failing
        return eval(compile(ast.Expression(tree), "<expression>", "eval"), variables)

    def remarks(self, expression: str) -> Iterator[str]:
        """Yield a remark on each name that stands for a local variable, where the user may mean a global."""
        names = {node.id for node in ast.walk(parse(expression)) if isinstance(node, ast.Name)}
        for name in sorted(names & self._failing.keys() & self._globals.keys()):
            if self._failing[name] is not self._globals[name]:
                yield f"{name} is the local variable of a function that failed. The global is globals()[{name!r}]."
