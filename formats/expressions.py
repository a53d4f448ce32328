"""Integer expressions: parsed into a tree, and computed exactly by walking it."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import TypeAlias

from kerndex.formats.dtypes import U32_MAX
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact

NAME = r"[A-Za-z_][A-Za-z0-9_]{0,63}"
UNITS = "units"
MAX_TOKENS = 200
"""This also bounds the depth of the tree, and so of every recursion over it."""

Node: TypeAlias = "int | str | tuple[str, Node, Node]"

_NAME = re.compile(NAME)
_TOKEN = re.compile(r"[0-9][0-9A-Za-z_.]*|[A-Za-z_][A-Za-z0-9_]*|//|\S")
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "//": 2, "%": 2}
_FUNCTIONS = ("ceil_div", "min", "max")
_DIVISIONS = ("//", "%", "ceil_div")
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "ceil_div": lambda n, d: -(-n // d),
    "min": min,
    "max": max,
}


class Expression:
    """`stride(x, 0)` counts as a name, spelled just so: its value is looked up like any other."""

    def __init__(self, tree: Node) -> None:
        self._tree = tree
        self._text = _show(tree)
        self.names = frozenset(_names(tree))
        self.name = tree if isinstance(tree, str) else None
        """The name, if that is all there is."""

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Expression({self._text!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    @property
    def constants(self) -> list[int]:
        return [int(token) for token in _TOKEN.findall(self._text) if token.isdigit()]

    def to_data(self) -> int | str:
        return self._tree if isinstance(self._tree, int) else self._text

    def evaluate(self, values: Mapping[str, int], *, u32: bool = False) -> int:
        """With `u32`, refuse what a kernel that redoes the sum in 32 bits would get wrong."""
        try:
            return _evaluate(self._tree, values, u32)
        except KeyError as missing:
            raise ArgumentMismatch(f"{missing.args[0]} is missing") from None
        except ZeroDivisionError:
            raise ArgumentMismatch(f"{self} divides by zero with {self.inputs(values)}") from None

    def inputs(self, values: Mapping[str, int]) -> str:
        return ", ".join(f"{name} = {values.get(name)}" for name in sorted(self.names))


def parse_expression(source: object) -> Expression:
    if type(source) not in (int, str):
        raise InvalidArtifact(f"expected an integer, or an expression as a string, got {source!r:.60}")
    return _parse(str(source))


def stride_name(buffer: str, axis: int) -> str:
    return f"stride({buffer}, {axis})"


def split_list(text: str) -> list[str]:
    """Split at the commas that stand outside parentheses."""
    parts, depth, start = [], 0, 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if character == "," and depth == 0:
            parts.append(text[start:position])
            start = position + 1
    return [*parts, text[start:]] if text[start:].strip() else parts


@lru_cache(maxsize=4096)
def _parse(text: str) -> Expression:
    expression = Expression(_Parser(text).whole())
    if str(expression) != text:
        _Parser(str(expression))  # It is stored as this text, which can have more tokens: 0 - a * b is -(a * b).
    return expression


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = _TOKEN.findall(text)[::-1]
        if len(self._tokens) > MAX_TOKENS:
            raise self._error(f"it has more than {MAX_TOKENS} tokens")

    def whole(self) -> Node:
        tree = self._binary(1)
        if self._peek() == "/":
            raise self._error("write // to round down, or ceil_div(n, d) to round up")
        self._take("")
        return tree

    def _binary(self, precedence: int) -> Node:
        left = self._atom()
        while _PRECEDENCE.get(self._peek(), 0) >= precedence:
            symbol = self._tokens.pop()
            left = self._combine(symbol, left, self._binary(_PRECEDENCE[symbol] + 1))
        return left

    def _atom(self) -> Node:
        token = self._peek()
        self._take(token)
        if token == "(":
            inner = self._binary(1)
            self._take(")")
            return inner
        if token == "-":
            return self._combine("-", 0, self._atom())
        if token.isascii() and token.isdigit() and len(token) <= 20:
            return self._literal(int(token))
        if not _NAME.fullmatch(token):
            raise self._error(f"expected an integer or a name, found {_spell(token)}")
        return self._call(token) if self._peek() == "(" else token

    def _call(self, function: str) -> Node:
        self._take("(")
        operands = [self._binary(1)]
        while self._peek() == ",":
            self._take(",")
            operands.append(self._binary(1))
        self._take(")")
        match operands:
            case [str(buffer), int(axis)] if function == "stride":
                return stride_name(buffer, axis)
            case [left, right] if function in _FUNCTIONS:
                return self._combine(function, left, right)
        raise self._error("the functions are ceil_div(a, b), min(a, b), max(a, b) and, in params, stride(buffer, axis)")

    def _combine(self, symbol: str, left: Node, right: Node) -> Node:
        if symbol in _DIVISIONS and right == 0:
            raise self._error("it divides by zero")
        if isinstance(left, int) and isinstance(right, int):
            return self._literal(_OPERATIONS[symbol](left, right))
        return (symbol, left, right)

    def _literal(self, value: int) -> int:
        if not -(2**63) <= value < 2**64:
            raise self._error(f"{value} does not fit 64 bits")
        return value

    def _peek(self) -> str:
        return str(self._tokens[-1]) if self._tokens else ""

    def _take(self, token: str) -> None:
        if self._peek() != token:
            raise self._error(f"expected {_spell(token)}, found {_spell(self._peek())}")
        del self._tokens[-1:]

    def _error(self, reason: str) -> InvalidArtifact:
        return InvalidArtifact(f"bad expression {self._text.strip()[:80]!r}: {reason}")


def _spell(token: str) -> str:
    return repr(token[:40]) if token else "the end"


def _evaluate(node: Node, values: Mapping[str, int], u32: bool) -> int:
    if isinstance(node, int):
        return node
    if isinstance(node, str):
        if u32 and not 0 <= values[node] <= U32_MAX:
            raise ArgumentMismatch(f"{node} = {values[node]} sets the launch's size, so it must fit u32")
        return values[node]
    symbol, left, right = node[0], _evaluate(node[1], values, u32), _evaluate(node[2], values, u32)
    if u32 and symbol == "ceil_div" and left + right - 1 > U32_MAX:
        raise ArgumentMismatch(f"{_show(node)} overflows: {left} + {right} - 1 does not fit u32")
    return _OPERATIONS[symbol](left, right)


def _names(node: Node) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, tuple):
        yield from _names(node[1])
        yield from _names(node[2])


def _show(node: Node, context: int = 0) -> str:
    if not isinstance(node, tuple):
        return str(node)
    symbol, left, right = node
    if symbol in _FUNCTIONS:
        return f"{symbol}({_show(left)}, {_show(right)})"
    if symbol == "-" and left == 0:
        return f"-{_show(right, 3)}"
    precedence = _PRECEDENCE[symbol]
    text = f"{_show(left, precedence)} {symbol} {_show(right, precedence + 1)}"
    return f"({text})" if precedence < context else text
