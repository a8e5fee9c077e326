"""Seeded random Arrow tables: each output format gives their columns back, or the job names one.

A column is drawn with its plain values, and with a parser that undoes the documented spelling.
"""

import base64
import csv
import json
import random
import re
import struct
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Context, Decimal
from fractions import Fraction
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from python_calamine import CalamineWorkbook

SEEDS = 25
PIECES = [*"a1 ,;\"'\\\t\n\r=+-@<&é😀\0\x1f\ufffe", "\r\n", "007", "_x000D_", "#N/A", "NaN", "<r>"]
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
MOMENT = re.compile(r"(-?\d+-\d\d-\d\d)(?: ([\d:.]+))?(?:Z|([-+])(\d\d)(\d\d)(\d\d)?)?")


class Drawn(NamedTuple):
    array: pa.Array
    values: list
    parse: Callable  # From a value of JSON, or from its text.


def text(draw):
    return "".join(draw.choices(PIECES, k=draw.randrange(5)))


def integer(draw, low, high):
    return draw.choice([low, high, 0, draw.randint(low, high) >> draw.randrange(40)])


def seconds(clock):
    hours, minutes, rest = map(Fraction, clock.removeprefix("-").split(":"))
    return (hours * 3600 + minutes * 60 + rest) * (-1 if clock.startswith("-") else 1)


def instant(spelled):
    day, clock, sign, *offset = MOMENT.fullmatch(spelled).groups()
    ahead = seconds(sign.strip("+") + ":".join(it or "0" for it in offset)) if sign else 0
    return int(np.datetime64(day).astype(np.int64)) * 86400 + seconds(clock or "0:0:0") - ahead


def leaf(draw):
    """A type, how to draw a value of it, and how to parse one."""
    unit, bits = draw.choice([*PER_SECOND]), draw.choice([8, 16, 32, 64])
    ticks, code = PER_SECOND[unit], draw.choice("efd")
    digits = draw.choice([5, 15, 19, 38, 76])
    scale = draw.randint(0, digits)
    zone = draw.choice([None, None, "UTC", "Europe/Amsterdam", "-03:30"])
    longest = min(2**62, 10**12 * ticks)
    return draw.choice(
        [
            (pa.null(), lambda: None, None),
            (pa.bool_(), lambda: draw.random() < 0.5, lambda it: it in (True, "true")),
            (f"int{bits}", lambda: integer(draw, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1), int),
            (f"uint{bits}", lambda: integer(draw, 0, 2**bits - 1), int),
            (
                pa.from_numpy_dtype(code),
                lambda: draw.choice(
                    [
                        *struct.unpack(f"3{code}", draw.randbytes(3 * struct.calcsize(code))),
                        float(draw.choice(["nan", "inf", "-inf", "1.5"])),
                    ]
                ),
                lambda it: float(np.dtype(code).type(float(it))),
            ),
            (
                (pa.decimal256 if digits > 38 else pa.decimal128)(digits, scale),
                lambda: Decimal(integer(draw, 1 - 10**digits, 10**digits - 1)).scaleb(
                    -scale, Context(prec=99)
                ),
                Decimal,
            ),
            (
                draw.choice([pa.string(), pa.large_string(), pa.string_view()]),
                lambda: text(draw),
                str,
            ),
            (pa.dictionary(pa.int8(), pa.string()), lambda: text(draw), str),
            (pa.json_(), lambda: json.dumps([text(draw)]), str),
            (pa.binary(), lambda: draw.randbytes(draw.randrange(5)), base64.b64decode),
            (pa.binary(3), lambda: draw.randbytes(3), base64.b64decode),
            (pa.uuid(), lambda: draw.randbytes(16), lambda it: UUID(it).bytes),
            (pa.date32(), lambda: integer(draw, -(10**7), 10**7), lambda it: instant(it) / 86400),
            (
                pa.timestamp(unit, zone),
                lambda: draw.choice(
                    [integer(draw, -longest, longest), draw.getrandbits(31) * ticks]
                ),
                lambda it: instant(it) * ticks,
            ),
            (
                (pa.time32 if ticks <= 1000 else pa.time64)(unit),
                lambda: integer(draw, 0, 86400 * ticks - 1),
                lambda it: seconds(it) * ticks,
            ),
            (
                pa.duration(unit),
                lambda: integer(draw, -(2**63), 2**63 - 1),
                lambda it: seconds(it) * ticks,
            ),
        ]
    )


def column(draw, count, depth=0, *, nulls=True):
    missing = [nulls and draw.random() < 0.15 for _ in range(count)]
    mask = pa.array(missing, pa.bool_())
    shape = draw.choice(["list", "fixed", "struct", "map", *["leaf"] * (5 + 3 * depth)])
    if shape == "leaf" or not nulls:
        kind, value, parse = leaf(draw)
        values = [None if it else value() for it in missing]
        return Drawn(pa.array(values, kind), values, parse)

    if shape == "struct":
        members = {name: column(draw, count, depth + 1) for name in ("a", 'b "é"')}
        array = pa.StructArray.from_arrays(
            [it.array for it in members.values()], members, mask=mask
        )
        values = [{name: it.values[row] for name, it in members.items()} for row in range(count)]

        def parse(stored):
            return {name: parsed(members[name], it) for name, it in stored.items()}

    else:
        lengths = [2 if shape == "fixed" else 0 if it else draw.randrange(3) for it in missing]
        offsets = pa.array(accumulate(lengths, initial=0), pa.int32())
        items = column(draw, sum(lengths), depth + 1)
        keys = column(draw, sum(lengths), nulls=False) if shape == "map" else None
        flat = (
            list(map(list, zip(keys.values, items.values, strict=True))) if keys else items.values
        )
        values = [flat[start:end] for start, end in pairwise(offsets.to_pylist())]
        if keys and keys.parse:
            array = pa.MapArray.from_arrays(offsets, keys.array, items.array, mask=mask)
        elif keys:  # No key may be null.
            return column(draw, count, depth)
        elif shape == "fixed":
            array = pa.FixedSizeListArray.from_arrays(items.array, 2, mask=mask)
        else:
            kind = draw.choice([pa.ListArray, pa.LargeListArray])
            array = kind.from_arrays(offsets, items.array, mask=mask)

        def parse(stored):
            if keys:
                return [[keys.parse(key), parsed(items, it)] for key, it in stored.items()]
            return [parsed(items, it) for it in stored]

    values = [None if is_missing else it for is_missing, it in zip(missing, values, strict=True)]
    return Drawn(array, values, lambda it: parse(strict_json(it) if isinstance(it, str) else it))


def parsed(drawn, stored):
    return None if stored is None else drawn.parse(stored)


def strict_json(spelled):
    return json.loads(spelled, parse_float=Decimal, parse_constant=pytest.fail)


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(comparable, value))
    return "NaN" if value != value else value


def from_excel(cell):
    if isinstance(cell, timedelta):
        return f"0:0:{Decimal(cell // timedelta(milliseconds=1)) / 1000}"
    if isinstance(cell, float):
        return Decimal(repr(cell))
    return str(cell) if isinstance(cell, date | datetime | time) else cell


def read_columns(path):
    if path.suffix == ".jsonl":
        rows = [strict_json(line) for line in path.read_bytes().splitlines()]
        return {name: [row[name] for row in rows] for name in rows[0]}
    if path.suffix == ".xlsx":
        rows = CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python()
        rows = [list(map(from_excel, row)) for row in rows]
    else:
        with path.open(newline="") as file:
            rows = list(csv.reader(file, delimiter="," if path.suffix == ".csv" else "\t"))
    return {
        name: [None if it == "" else it for it in cells] for name, *cells in zip(*rows, strict=True)
    }


def assert_given_back(output, columns):
    if output.suffix == ".parquet":
        given, written = pq.read_table("in.parquet"), pq.read_table(output)
        for name in columns:
            assert written.field(name).equals(given.field(name), check_metadata=True)
            found, expected = written[name], given[name]
            has_nan = not expected.equals(pq.read_table("in.parquet", columns=[name])[0])
            assert found.equals(expected) or (has_nan and spelling(found) == spelling(expected))
        return
    written = read_columns(output)
    for name, drawn in columns.items():
        for cell, value in zip(written[name], drawn.values, strict=True):
            if output.suffix != ".jsonl" and value in ("", b""):
                value = None  # These two readers cannot tell them apart.
            if (
                output.suffix.endswith("sv")
                and cell != value
                and re.match(r"'\s*[-+=@]", cell or "")
            ):
                cell = cell[1:]
            assert comparable(parsed(drawn, cell)) == comparable(value), (drawn.array.type, cell)


def is_writable(array):
    try:
        pq.write_table(pa.table({"a": array}), pa.MockOutputStream(), row_group_size=4)
    except pa.ArrowNotImplementedError:
        return False
    return True


def spelling(chunks):
    return chunks.to_string(window=99, container_window=99, element_size_limit=9999)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_every_column_is_given_back_or_named(classify, suffix):
    output, checked = Path(f"out.{suffix}"), 0
    for seed in range(SEEDS):
        draw = random.Random(f"{seed}{suffix}")
        count = draw.randint(1, 6)
        columns = {f"c{index}": column(draw, count) for index in range(12)}
        columns = {name: drawn for name, drawn in columns.items() if is_writable(drawn.array)}
        while True:
            arrays = {name: drawn.array for name, drawn in columns.items()}
            table = pa.table({"text": ["good"] * count, **arrays})
            pq.write_table(table, "in.parquet", row_group_size=4)
            output.unlink(missing_ok=True)
            result = classify("--input", "in.parquet", "-o", output, status=None)
            if not result.status:
                break
            assert "a map repeats a key" in result.err
            assert not list(Path().glob("out.*"))
            del columns[re.search(r"the column '(\w+)'", result.err)[1]]
        assert_given_back(output, columns)
        checked += len(columns)
    assert checked > 11 * SEEDS
