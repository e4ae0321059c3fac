"""Tell whether the code between a non-blocking send and its wait could write to the send's buffer."""

from __future__ import annotations

import ast

from allranks.source.structure import Block, calls_in, child_at, last_name, spans

_SENDS = {"Isend", "Issend", "Irsend"}
_OTHER_MESSAGES = {"Irecv", "Recv", "Send", "Sendrecv", "Barrier", "Wait", "Waitall"}
_HARMLESS_CALLS = _SENDS | _OTHER_MESSAGES | {"append", "range", "enumerate", "zip"}


def is_awaited_at_once(tree: ast.Module, line: int) -> bool:
    """Whether nothing but other messages stands between the sends on a line and the wait for them."""
    way = _way_to(tree, line)
    if not way:
        return False
    own_block, own = way[-1]
    sends = {call for call in calls_in(own) if last_name(call.func) in _SENDS}
    shares_its_line = any(spans(own, other.lineno) for other in own_block if other is not own)
    if not sends or shares_its_line:
        return False
    holder = _holder_of_requests(own)
    if not holder:
        return _is_harmless(own, own, holder) and sends <= set(_awaited_in(own))
    for block, statement in reversed(way):
        for later in block[block.index(statement) :]:
            if not _is_harmless(later, own, holder):
                return False
            if later is not statement and any(_is_name(each, holder) for each in _awaited_in(later)):
                return True
    return False


def _way_to(node: ast.AST, line: int) -> list[tuple[Block, ast.stmt]]:
    """The statements that span a line, outermost first, each after the body that holds it."""
    way = []
    while found := child_at(node, line):
        way.append(found)
        _, node = found
    return way


def _is_name(node: ast.expr, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _holder_of_requests(statement: ast.stmt) -> str:
    """The variable in which a statement keeps its requests, if there is one."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
        case ast.AugAssign(target=ast.Name(id=name), value=ast.List() | ast.ListComp()):
            return name
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="append"))):
            return name
    return ""


def _awaited_in(statement: ast.stmt) -> list[ast.expr]:
    """What a statement such as `a.Wait()` or `Request.Waitall([a, b])` waits for."""
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=request, attr="Wait"))):
            return [request]
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="Waitall"), args=[ast.List(elts=requests), *_])):
            return requests
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="Waitall"), args=[requests, *_])):
            return [requests]
    return []


def _is_harmless(statement: ast.stmt, own: ast.stmt, holder: str) -> bool:
    """Whether it only makes messages, goes on to the next statement, and drops none of the requests."""
    for node in ast.walk(statement):
        match node:
            case ast.Call() if last_name(node.func) not in _HARMLESS_CALLS:
                return False
            case ast.Assign(targets=[ast.Name(id=name)]):
                is_only_assignment = node is own and statement is own  # in a loop, each turn drops a request
                if name == holder and not is_only_assignment:
                    return False
            case ast.AugAssign():
                if not holder or _holder_of_requests(node) != holder:
                    return False
            case ast.Expr() | ast.If() | ast.For():
                pass
            case ast.stmt() | ast.Yield() | ast.YieldFrom() | ast.Await() | ast.Lambda() | ast.GeneratorExp():
                return False
            case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                return False
    return True
