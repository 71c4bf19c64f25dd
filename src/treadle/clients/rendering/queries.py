"""Recognises a template that looks far only to find the last query, as those that drop earlier reasoning do.

A query is a user's message that passes the template's own test. Apart from the search for it, such a template must be
local, and may ask only on which side of that query a message lies.
"""

from collections.abc import Callable
from typing import NamedTuple

from jinja2 import Environment, TemplateError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from treadle.clients.rendering.locality import is_local_tree, parse
from treadle.core.messages import Message


class _Search(NamedTuple):
    found: nodes.NSRef
    """Where the loop leaves the position of the last query."""
    message_name: str
    conditions: list[nodes.Node]


def query_test(source: str) -> Callable[[Message], bool] | None:
    """Tells whether a message, as the template is given it, is a query. None for any other kind of template."""
    tree = parse(source)
    if tree is None or any(name.name == "messages" and name.ctx != "load" for name in tree.find_all(nodes.Name)):
        return None
    for at in range(1, len(tree.body)):
        if search := _read_search(tree.body[at - 1], tree.body[at]):
            for later in tree.body[at + 1 :]:
                if isinstance(later, nodes.For) and later.iter == _expression("messages"):
                    later.body = [_WithoutSides(search.found).visit(statement) for statement in later.body]
            del tree.body[at - 1 : at + 1]
            return _compile(search) if search.found.name not in _names(tree) and is_local_tree(tree) else None
    return None


def _read_search(opening: nodes.Node, loop: nodes.Node) -> _Search | None:
    """A new namespace, and then a loop that does nothing but note a position in it."""
    match opening, loop:
        case (
            nodes.Assign(target=nodes.Name(name=space), node=nodes.Call(node=nodes.Name(name="namespace")) as call),
            nodes.For(target=nodes.Name(name=message), test=None, else_=[], body=[*steps, nodes.If() as check]),
        ) if not check.elif_ and not check.else_:
            conditions = _conjuncts(check.test)
        case _:
            return None
    match loop.iter, steps, check.body:
        case source, [], [nodes.Assign(target=nodes.NSRef() as found, node=position)] if source == _expression(
            "messages"
        ) and position == _expression("loop.index0"):
            pass
        # Backwards, with a flag that the first match lowers.
        case (
            source,
            [nodes.Assign(target=nodes.Name(name=index), node=position)],
            [
                nodes.Assign(target=nodes.NSRef() as flag, node=nodes.Const(value=False)),
                nodes.Assign(target=nodes.NSRef() as found, node=nodes.Name(name=noted)),
            ],
        ) if (
            source == _expression("messages[::-1]")
            and position == _expression("messages | length - 1 - loop.index0")
            and noted == index != message
            and flag != found
            and nodes.Keyword(flag.attr, nodes.Const(True)) in call.kwargs
            and conditions[0] == _expression(f"{space}.{flag.attr}")
            and flag.name == space
        ):
            del conditions[0]
        case _:
            return None
    asks_for_user = any(_expression(f"{message}{role} == 'user'") in conditions for role in (".role", "['role']"))
    if found.name == space and asks_for_user and all(_names(each) <= {message} for each in conditions):
        return _Search(found, message, conditions)
    return None


class _WithoutSides(NodeTransformer):
    """Takes out the comparisons of a message's position with the query's."""

    def __init__(self, found: nodes.NSRef) -> None:
        self._sides = [_expression("loop.index0"), _expression(f"{found.name}.{found.attr}")]

    def visit_For(self, node: nodes.For) -> nodes.Node:
        return node  # In there, `loop` is another loop.

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        sides = [node.expr, *(operand.expr for operand in node.ops)]
        return nodes.Const(True) if self._sides in (sides, sides[::-1]) else node


def _compile(search: _Search) -> Callable[[Message], bool] | None:
    body: list[nodes.Node] = [nodes.Output([nodes.TemplateData("query")])]
    for condition in reversed(search.conditions):
        body = [nodes.If(condition, body, [], [])]
    environment, tree = ImmutableSandboxedEnvironment(), nodes.Template(body)
    tree.set_lineno(1).set_environment(environment)
    try:
        template = environment.from_string(tree)
    except TemplateError:
        return None
    return lambda message: bool(template.render({search.message_name: message}))


def _conjuncts(test: nodes.Node) -> list[nodes.Node]:
    return [*_conjuncts(test.left), *_conjuncts(test.right)] if isinstance(test, nodes.And) else [test]


def _names(node: nodes.Node) -> set[str]:
    return {each.name for each in (node, *node.find_all(nodes.Name)) if isinstance(each, nodes.Name)}


def _expression(source: str) -> nodes.Node:
    return next(Environment().parse(f"{{{{ {source} }}}}").find_all(nodes.Expr))
