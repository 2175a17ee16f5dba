"""The frame library and the dtype never change an answer."""

import datetime
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import metabayes_jax as mb
from metabayes_jax.data.encoding import Encoding
from metabayes_jax.data.table import Table
from metabayes_jax.model.terms import Roles

RANDOM, N = np.random.default_rng(0), 60
DAYS = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(N) % 6 * 7, "D")
WORDS = ["low", "middle", "high"]
TABLE = pd.DataFrame(
    {
        "task": np.arange(N) // 6,
        "day": DAYS,
        "lag": DAYS - DAYS[0],
        "rating": RANDOM.integers(7, 13, N),
        "dose": RANDOM.integers(1, 5, N) / 10,
        "year": 2000 + RANDOM.integers(0, 40, N) / 2,
        "word": pd.Categorical.from_codes(RANDOM.integers(3, size=N), WORDS, ordered=True),
        "flag": RANDOM.random(N) < 0.5,
        "y": RANDOM.normal(size=N),
    }
)


def objects(convert):
    return lambda values: pd.Series([*map(convert, values)], dtype=object)


def backed(kind):
    return lambda values: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values).cast(kind)))


def dictionary(values):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values)))


DECIMALS = objects(lambda v: Decimal(f"{v:.2f}"))
NUMBERS = {
    "Decimal": DECIMALS,
    "Fraction": objects(lambda v: Fraction(str(v))),
    "object": "object",
    "Float64": "Float64",
    "double[pyarrow]": "double[pyarrow]",
    "decimal[pyarrow]": lambda values: backed(pa.decimal128(9, 2))(DECIMALS(values)),
    "sparse": "Sparse[float]",
}
WHOLE = {k: k for k in ("uint8", "int16", "Int64", "float16", "float32", "int8[pyarrow]")}
FORMS = {
    "rating": NUMBERS | WHOLE,
    "task": NUMBERS | {"category": "category", "int64[pyarrow]": "int64[pyarrow]"},
    "dose": NUMBERS | {"float32": "float32"},
    "year": NUMBERS | {"float32": "float32"},
    "day": {k: k for k in ("datetime64[s]", "timestamp[us][pyarrow]", "date32[pyarrow]", "object")}
    | {"date": objects(lambda v: v.date()), "date64[pyarrow]": "date64[pyarrow]"},
    "lag": {"duration[s][pyarrow]": "duration[s][pyarrow]", "object": "object"},
    "word": {"dictionary[pyarrow]": dictionary},
    "flag": {k: k for k in ("boolean", "bool[pyarrow]", "object")},
}
# Between them, these use every column as a number, a label, a time and a target.
MODELS = [
    (mb.Regression("rating", ["day", "year", "lag", "year:year"], family="ordinal"), Roles()),
    (mb.Regression("word", ["flag", "rating"], categorical=["rating"], family="ordinal"), Roles()),
    (mb.Regression("flag", ["word"], groups=["day", "dose"], family="bernoulli"), Roles("lag")),
    (mb.Curves("rating", ["dose"], weights="year", groups=["lag"]), Roles("day")),
    (mb.Regression("y", categorical=["task"]), Roles(None, ("task",))),
]


def retyped(name, form):
    convert = FORMS[name][form]
    column = TABLE[name].astype(convert) if isinstance(convert, str) else convert(TABLE[name])
    return TABLE.assign(**{name: column})


def encoded(model, roles, fitted, asked):
    """All that a method is ever given of the two tables."""
    schema = model.bind_roles(Table.of(fitted, "task"), None, roles)
    table = Table.of(asked, "task")
    raw = {name: schema.read(table, name) for names in schema.sources.values() for name in names}
    return schema.encode(raw) | {"owner": table.owner}, schema.units.classes


def assert_read_alike(other):
    for model, roles in MODELS:
        expected, classes = encoded(model, roles, TABLE, TABLE)
        for pair in ((other, other), (TABLE, other), (other, TABLE)):
            found = encoded(model, roles, *pair)
            assert found[1] == classes
            for name, values in expected.items():
                np.testing.assert_allclose(found[0][name], values, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(("name", "form"), [(k, form) for k in FORMS for form in FORMS[k]])
def test_a_column_of_any_dtype_is_read_alike(name, form):
    assert_read_alike(retyped(name, form))


def as_polars():
    words = pl.Series(TABLE.word.astype(str)).cast(pl.Enum(WORDS))
    return pl.from_pandas(TABLE).with_columns(
        pl.col("day").cast(pl.Date),
        pl.col("rating").cast(pl.Decimal(9, 1)),
        pl.col("task").cast(pl.Int128),
        word=words,
        unused=pl.Series([2**100] * N, dtype=pl.Int128),
        nested=pl.Series([[1]] * N, dtype=pl.List(pl.Int128)),
    )


def as_arrow():
    return pa.Table.from_pandas(TABLE.assign(day=TABLE.day.dt.date, dose=DECIMALS(TABLE.dose)))


@pytest.mark.parametrize(
    "make", [as_polars, as_arrow, lambda: as_arrow().to_pandas(types_mapper=pd.ArrowDtype)]
)
def test_a_frame_of_any_library_is_read_alike(make):
    assert_read_alike(make())


@pytest.mark.parametrize("task", ["day", ["day", "flag"], "dose"])
def test_tasks_are_the_same_tasks_in_any_library(task):
    method = mb.Conjugate(calibrate=False)
    prior = mb.fit(mb.Regression("y", noise="shared"), TABLE, task=task, method=method, check=False)
    expected = prior.adapt(TABLE).predict(TABLE, level=None)["mean"]
    frames = [TABLE, as_polars(), as_arrow(), as_arrow().to_pandas(types_mapper=pd.ArrowDtype)]
    for first, second in zip(frames, frames[1:] + frames[:1]):
        found = prior.adapt(first[:30]).update(second[30:]).predict(second, level=None)
        assert type(found) is type(second)
        np.testing.assert_allclose(np.asarray(found["mean"]), expected, atol=1e-9)


@pytest.mark.parametrize("library", [pl.DataFrame, pa.table])
def test_long_ids_beside_a_gap_keep_their_last_digit(library):
    table = Table.of(library({"task": [2**60, None, 2**60 + 1]}), "task")
    assert list(table.ids) == [2**60, 2**60 + 1] and list(table.owner) == [0, -1, 1]


@pytest.mark.parametrize(
    "value", [pd.Timestamp("2024-01-08"), datetime.date(2024, 1, 8), Decimal("1.50")]
)
def test_levels_are_found_as_older_files_spelled_them(value):
    encoding = Encoding("level", "category", [0.5], levels=["0", str(value)])
    assert encoding.read(Table.of(pd.DataFrame({"level": [value]}), None)) == [1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"target": ["a", "b"]}, "first argument is the target"),
        ({"target": TABLE}, "name of a column"),
        ({"target": "y", "features": [["a", "b"]]}, "Each of features"),
        ({"target": "y", "offset": TABLE.y}, "offset must be the name"),
    ],
)
@pytest.mark.parametrize("kind", [mb.Regression, mb.Curves])
def test_what_is_no_name_of_a_column_is_refused(kind, arguments, words):
    with pytest.raises(mb.ModelError, match=words):
        kind(**arguments)
