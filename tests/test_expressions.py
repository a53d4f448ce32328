import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import refused

import kerndex
from kerndex.formats.arguments import parse_argument
from kerndex.formats.expressions import parse_expression


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("ceil_div(m, 8)", 3),
        ("m - n - 1", 7),
        ("m - (n - 1)", 9),
        ("2 + m * n % 10", 5),
        ("m // 2 * 2", 16),
        ("-m + max(n, min(m, 12))", -5),
        ("m * 4294967296 * 4294967296", 17 << 64),
    ],
)
def test_values_are_exact(text, value):
    assert parse_expression(text).evaluate({"m": 17, "n": 9}) == value


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("n / 2", "ceil_div"),
        ("n // (2 - 2)", "divides by zero"),
        ("ceil_div(n, 0)", "divides by zero"),
        ("1.5", "expected an integer"),
        ("n ** 2", "found '*'"),
        ("__import__(os)", "the functions are"),
        ("min(n)", "the functions are"),
        ("(n", "expected ')'"),
        ("", "found the end"),
        ("(" * 5000, "tokens"),
        ("4294967296 * 4294967296", "64 bits"),
    ],
)
def test_bad_expressions_say_why(text, phrase):
    with refused("invalid_artifact", phrase):
        parse_expression(text)


def combine(inner):
    binary = st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "//", "%"]), inner)
    return (
        binary | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner) | inner.map("-{}".format)
    )


@given(st.recursive(st.sampled_from(["m", "n", "0", "1", "7", "256"]), combine, max_leaves=7))
def test_expressions_mean_what_python_means_also_after_storage(text):
    values = {"m": 17, "n": -9}
    try:
        expected = eval(text, values.copy())
    except ZeroDivisionError:
        with pytest.raises(kerndex.Error, match="divides by zero"):
            parse_expression(text).evaluate(values)
    else:
        stored = parse_expression(text).to_data()
        assert parse_expression(stored).evaluate(values) == expected
        assert parse_expression(stored).to_data() == stored


@given(
    st.lists(st.sampled_from([*"x:[](),*?+- 2", "in ", "f32", "min", "stride", "\n", "é"]), max_size=12).map("".join)
)
def test_any_shape_is_refused_or_survives_storage(text):
    try:
        arg = parse_argument(f"x: in f32[{text}]")
    except kerndex.InvalidArtifact:
        return
    assert parse_argument(str(arg)) == arg
