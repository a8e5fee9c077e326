"""CSV, TSV, JSON Lines, Parquet and plain lines as tables, whose cells stay as they were typed."""

import codecs
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any
from uuid import uuid4

import duckdb

from onnxruntime_ep_amx.jobs.formats import Format, format_of
from onnxruntime_ep_amx.jobs.header import Header, find_header
from onnxruntime_ep_amx.jobs.scoring import Source
from onnxruntime_ep_amx.jobs.table import Column, Table, address, identifier, literal
from onnxruntime_ep_amx.messages import AmxError, notice

STDIN = Path("-")
MAX_ROW_BYTES = 16 << 20
_MEMORY_LIMIT = "1 GB"
_HEAD_LINES = 100  # How far down a header may be.
_NOT_TEXT = {".xlsx", ".xls", ".ods", ".gz", ".zip"}

Database = duckdb.DuckDBPyConnection


@contextmanager
def open_table(source: Source) -> Iterator[Table]:
    path, encoding = source.path, source.encoding
    name = "standard input" if path == STDIN else str(path)
    if path.suffix.lower() in _NOT_TEXT:
        raise AmxError(f"Cannot read {name}: unpack it, or save it as CSV, JSON Lines or Parquet")
    with ExitStack() as stack:
        database = stack.enter_context(_database(name))
        try:
            if format_of(path) is Format.PARQUET:
                table = _parquet(database, address(stack.enter_context(path.open("rb"))))
            else:
                # DuckDB reads few encodings, and a pipe only once, so it gets a copy.
                copy = stack.enter_context(TemporaryFile("w", encoding="utf-8"))
                with _open_text(path, encoding) as text:
                    table = _text(database, text, copy, source)
            for column in source.columns:
                table.find(column)
            table.length  # noqa: B018
        except OSError as error:
            raise AmxError(f"Cannot read {name}: {error.strerror}") from error
        except UnicodeError as error:
            raise AmxError(
                f"{name} is not {encoding} text: name its encoding, as in --encoding cp1252 or "
                "--encoding utf-16"
            ) from error
        yield table


@contextmanager
def _database(name: str) -> Iterator[Database]:
    settings: dict[str, Any] = {
        "threads": 1,  # The cores are the model's.
        "memory_limit": _MEMORY_LIMIT,
        "temp_directory": str(Path(gettempdir(), f"ort-amx-{uuid4().hex}")),
        "enable_external_file_cache": False,
        "autoinstall_known_extensions": False,
    }
    try:
        with duckdb.connect(config=settings) as database:
            yield database.execute("SET enable_progress_bar = false")
    except duckdb.OutOfMemoryException as error:
        raise AmxError(f"The rows of {name} are too large to stream in {_MEMORY_LIMIT}") from error
    except duckdb.Error as error:
        raise AmxError(f"Cannot read {name}: {_cause(error)}") from error


def _open_text(path: Path, encoding: str) -> IO[str]:
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        if path == STDIN:
            return open(sys.stdin.fileno(), encoding=codec, closefd=False)
        return path.open(encoding=codec)
    except LookupError:
        raise AmxError(f"There is no encoding named {encoding!r}") from None


def _text(database: Database, text: IO[str], copy: IO[str], source: Source) -> Table:
    path, column = source.path, source.columns[-1]
    head = list(islice(text, _HEAD_LINES))
    if "\0" in "".join(head)[:2]:  # UTF-16 with no byte-order mark decodes without an error.
        raise UnicodeError
    file, format = address(copy), format_of(path)
    if format is None and source.lines and path.suffix.lower() != ".json":
        texts = (line.removesuffix("\n") for line in chain(head, text) if line.strip())
        _write(copy, (json.dumps({column: line}, ensure_ascii=False) + "\n" for line in texts))
        return _json(database, file, column)
    if format is Format.JSONL or (format is None and re.match(r"[\s\[]*\{", "".join(head))):
        _write(copy, chain(head, text))
        return _json(database, file, column)
    header = find_header(head, column)
    if header is None:
        raise AmxError(f"The input has no header in its first {_HEAD_LINES} lines")
    if header.start:
        notice(f"The header is on line {header.start + 1}; the lines above it are left out")
    # Empty lines take the header's place, so that errors give the right line numbers.
    _write(copy, chain("\n" * header.end, head[header.end :], text))
    return _delimited(database, file, header, format or Format.CSV)


def _write(copy: IO[str], lines: Iterable[str]) -> None:
    copy.writelines(lines)
    copy.flush()


def _parquet(database: Database, file: Path) -> Table:
    source = f"read_parquet({literal(file)})"
    relation = database.sql(f"FROM {source}")
    columns = []
    for name, kind in zip(relation.columns, relation.types, strict=True):
        cell = identifier(name)
        text = f"to_json({cell})" if kind.id in ("list", "struct", "map") else cell
        columns.append(Column(name, f"{text}::VARCHAR", cell))
    return Table(database, file, Format.PARQUET, source, columns)


def _json(database: Database, file: Path, column: str) -> Table:
    """Objects are kept whole, and their types are JSON's own: no string becomes a date."""
    source = f"read_json_objects({literal(file)}, maximum_object_size = {MAX_ROW_BYTES})"
    # One object of each shape, since merging shapes keeps every object that it is given in memory.
    shapes = f"SELECT first(json) AS json FROM {source} GROUP BY json_structure(json)"
    ((structure,),) = database.sql(f"SELECT json_group_structure(json) FROM ({shapes})").fetchall()
    kinds = json.loads(structure or '"NULL"')
    if kinds == "NULL":
        kinds = {column: "VARCHAR"}
    if not isinstance(kinds, dict):
        raise AmxError("Each line of a JSON Lines file must be an object")
    columns = []
    for name, kind in kinds.items():
        pointer = literal("/" + name.replace("~", "~0").replace("/", "~1"))
        typed = f"json_transform(json -> {pointer}, {literal(json.dumps(kind))})"
        columns.append(Column(name, f"(json ->> {pointer})", typed))
    return Table(database, file, Format.JSONL, source, columns)


def _delimited(database: Database, file: Path, header: Header, format: Format) -> Table:
    cells = [f"c{index}" for index in range(len(header.names))]
    values = [f"regexp_replace({cell}, '^ ', '')" for cell in cells] if header.spaced else cells
    columns = list(map(Column, header.names, values, values))

    def read(quoting: str) -> Table:
        source = f"""read_csv(
            {literal(file)}, delim = {literal(header.separator)}, {quoting},
            columns = {dict.fromkeys(cells, "VARCHAR")}, header = false, skip = 0, comment = '',
            null_padding = true, allow_quoted_nulls = false, parallel = false,
            max_line_size = {MAX_ROW_BYTES}, buffer_size = {2 * MAX_ROW_BYTES}
        ) WHERE NOT regexp_full_match(concat({", ".join(cells)}), '\\s*') OR {kept_if_empty}"""
        table = Table(database, file, format, source, columns)
        table.length  # noqa: B018
        return table

    # A row with nothing in it is left out. In a file of one column, "" is an empty text.
    kept_if_empty = "c0 = ''" if len(cells) == 1 else "false"
    try:
        return read("""auto_detect = false, quote = '"', escape = '"'""")
    except duckdb.InvalidInputException:
        # Standard quoting goes first, as the sniffer can take apostrophes for quotes.
        with suppress(duckdb.InvalidInputException):
            return read("auto_detect = true, sample_size = -1")
        raise


def _cause(error: duckdb.Error) -> str:
    """DuckDB's message, without its advice on options that our users cannot set."""
    message = re.split(r"Possible (?:fix|Solution)|Try |\n\n|\n +file =", str(error))[0]
    message = re.sub(r"""^[\w ]+ Error: | (?:in )?file ["']/proc/self/fd/\d+["']""", "", message)
    # Its count for JSON leaves out empty lines, and runs one ahead.
    message = re.sub(r", at byte \d+ in (?:line|record/value)", " near record", message)
    return "; ".join(line.strip()[:200] for line in message.splitlines() if line.strip())
