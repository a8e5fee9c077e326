"""The input as a table: its columns, its length, and its rows with their texts."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from typing import IO, TYPE_CHECKING

from onnxruntime_ep_amx.jobs.backslashes import SPARK_PART, doubles_marks
from onnxruntime_ep_amx.jobs.cells import HALF_CHARACTER, as_json, is_missing
from onnxruntime_ep_amx.jobs.delimited import DelimitedReader
from onnxruntime_ep_amx.jobs.file_rows import file_records
from onnxruntime_ep_amx.jobs.formats import Format, Quoting
from onnxruntime_ep_amx.jobs.header import HEAD_LINES, Header, find_header, plain_name
from onnxruntime_ep_amx.jobs.input_files import InputSpec, Shard, find_shards
from onnxruntime_ep_amx.jobs.model_texts import as_model_text
from onnxruntime_ep_amx.jobs.objects import exact_cells, read_objects
from onnxruntime_ep_amx.jobs.row_names import with_row_names
from onnxruntime_ep_amx.jobs.rows import (
    MAX_ROW_CHARACTERS,
    BadLine,
    Notices,
    Record,
    Row,
    Text,
    too_long,
)
from onnxruntime_ep_amx.jobs.windows import arriving
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.tasks.base.columns import unique

if TYPE_CHECKING:
    from onnxruntime_ep_amx.jobs.parquet_input import ParquetReader
    from onnxruntime_ep_amx.jobs.workbook_input import SheetReader

MAX_COLUMNS = 16_384  # As in a spreadsheet. Objects with more keys can only stay objects.
_PIPE_HEAD_ROWS = 10_000
_PIECE = 1 << 16


@contextmanager
def open_table(spec: InputSpec) -> Iterator["Table"]:
    """The whole input, checked. A pipe is copied for that."""
    with ExitStack() as cleanup:
        shards = find_shards(spec)
        shards[0].copy_pipe(cleanup)
        yield Table(spec, shards)


class Table:
    """Opening it reads files to their end, so that a bad one is refused before any work is done.

    Of a pipe it reads only the start, and `length` is then None.
    """

    def __init__(self, spec: InputSpec, shards: list[Shard], output: Format | None = None) -> None:
        self.spec, self.shards = spec, shards
        self.format = shards[0].format
        if spec.sheet is not None and self.format is not Format.XLSX:
            raise AmxError("--sheet is for an Excel workbook")
        self.columns: dict[str, str] = {}  # Each key of a row's cells, and the header's name.
        self.has_objects = self.has_more_keys = False
        self.header: Header | None = None
        self.is_standard = True  # Whether every file is as RFC 4180 or JSON says.
        self.quotes_all = False  # Whether a delimited file quotes cells that need none.
        self.length: int | None = None
        self._notices = Notices()
        self._sheet: tuple[Shard, SheetReader] | None = None  # The last, as it is slow to read.
        self._output = output
        self._conversations: dict[str, tuple[Record, Shard]] = {}  # The first under each key.
        self._piped: Iterator[Record | None] | None = None
        if spec.files:
            self.length = len(spec.files)
        elif shards[0].is_pipe:
            self._start_pipe()
        else:
            self._check_files_in_one_quoting()
        if not self.columns:  # No object at all.
            self.columns = {name: name for name in spec.columns}
        self.text_keys = [self.find(name) for name in spec.columns]
        self.first_conversation = next(
            (
                self._row(*self._conversations[key])
                for key in self.text_keys
                if key in self._conversations
            ),
            None,
        )

    @property
    def has_types(self) -> bool:
        """Whether a cell may be anything but text."""
        is_text = self.format is None or self.format.is_delimited
        return self.has_objects or not is_text or bool(self.shards[0].partition)

    def find(self, name: str) -> str:
        """The key of the column that the user means."""
        return self._find(name, self.columns)

    def rows(self) -> Iterator[Row]:
        return filter(None, self.rows_and_pauses())

    def rows_and_pauses(self) -> Iterator[Row | None]:
        """None stands where a pipe has no more for now."""
        for shard in self.shards:
            with self._naming(shard):
                for record in self._piped or self._records(shard):
                    try:
                        if record and self._piped and self.has_objects:
                            self._check_keys(record)
                        yield record and self._row(record, shard)
                    except BadLine:
                        yield None  # So that the rows before it are finished.
                        raise

    def parquet_readers(self) -> Iterator["ParquetReader"]:
        for shard in self.shards:
            with self._naming(shard), ExitStack() as cleanup:
                yield self._parquet_reader(shard, cleanup)

    def _row(self, record: Record, shard: Shard) -> Row:
        if self.spec.files:  # A name needs no place, and must keep any bytes that are not UTF-8.
            return Row([*record.cells.values()], record.cells, record.size, record.json)
        place = f"{self._place(record)} of {shard.name}"
        if record.may_round and record.json and self._respells_numbers(record):
            record = record._replace(cells=exact_cells(record.json))
        texts = self._texts(record, self.text_keys)
        row = Row(texts, record.cells, record.size, record.json, record.number_formats, place)
        for key, text in zip(self.text_keys, row.texts, strict=True):
            # Written as other bytes and NaNs are, these would be other texts to the next job.
            cell = row.cells.get(key)
            if isinstance(cell, bytes) or (isinstance(cell, float) and is_missing(cell)):
                cells = {**row.cells, key: text if isinstance(cell, bytes) else None}
                row = row._replace(cells=cells, json=row.json and as_json(cells))
        return row

    def _respells_numbers(self, record: Record) -> bool:
        has_number = any(isinstance(record.cells.get(key), float) for key in self.text_keys)
        return has_number or self._output is not Format.JSONL

    def _check_files_in_one_quoting(self) -> None:
        """A backslash means the same in every row, also before the first that shows it."""
        is_delimited = self.format is not None and self.format.is_delimited
        is_from_spark = is_delimited and all(SPARK_PART.search(it.name) for it in self.shards)
        if is_from_spark and not self.spec.quoting and not self._doubling_marks():
            self.spec = self.spec._replace(quoting=Quoting.BACKSLASH)
        self._check_files()
        if "backslash" in self._notices.given:
            if shard := self._doubling_marks():
                raise AmxError(
                    f'The input spells a quotation mark as \\", and {shard.name} also as "": say '
                    "which is meant with --quoting backslash or --quoting standard"
                )
            self.spec, self.columns = self.spec._replace(quoting=Quoting.BACKSLASH), {}
            self._check_files()

    def _doubling_marks(self) -> Shard | None:
        for shard in self.shards:
            with self._naming(shard), ExitStack() as cleanup:
                if doubles_marks(_lines([], shard.open_text(cleanup, self.spec.encoding))):
                    return shard
        return None

    def _check_files(self) -> None:
        self.length = 0
        # A bad cell matters only under the key that the whole input turns out to mean.
        faults: dict[str, AmxError] = {}
        wanted = {plain_name(name) for name in self.spec.columns}
        for shard in self.shards:
            with self._naming(shard):
                known, keys = -1, []
                for record in self._records(shard):
                    self.length += 1
                    self._add_keys(record)
                    if known != len(self.columns):
                        keys += [
                            key
                            for key in islice(self.columns, max(known, 0), None)
                            if plain_name(key) in wanted
                        ]
                        known = len(self.columns)
                    for key in keys:
                        try:
                            if isinstance(self._texts(record, [key])[0], list):
                                self._conversations.setdefault(key, (record, shard))
                        except BadLine as error:
                            faults.setdefault(key, AmxError(f"Cannot read {shard.name}: {error}"))
        for name in self.spec.columns if faults else []:
            if fault := faults.get(self.find(name)):
                raise fault

    def _start_pipe(self) -> None:
        with self._naming(self.shards[0]):
            records = arriving(self._records(self.shards[0]))
            head, size = [], 0
            for record in records:
                head.append(record)
                if record:
                    self._add_keys(record)
                    size += record.size
                is_enough = len(head) == _PIPE_HEAD_ROWS or size > MAX_ROW_CHARACTERS
                if size and (is_enough or not record or not self.has_objects):
                    break
        self._piped = chain(head, records)

    def _add_keys(self, record: Record) -> None:
        if self.has_objects and not record.cells.keys() <= self.columns.keys():
            for key in record.cells:
                if len(self.columns) < MAX_COLUMNS or key in self.spec.columns:
                    self.columns[key] = key
                elif key not in self.columns:
                    self.has_more_keys = True

    def _check_keys(self, record: Record) -> None:
        """A pipe's later objects may spell the key of their text in another way, or add keys."""
        for key in self.text_keys:
            if key not in record.cells and plain_name(key) in map(plain_name, record.cells):
                raise BadLine(f"line {record.number} spells the key {key!r} in another way")
        late = record.cells.keys() - self.columns.keys()
        if late and self._output and self._output.is_delimited:
            raise BadLine(
                f"line {record.number} has the key {min(late)!r}, for which the first rows made no "
                "column: --output-format jsonl keeps every key"
            )

    @contextmanager
    def _naming(self, shard: Shard) -> Iterator[None]:
        self._notices.file = shard.name
        try:
            yield
        except (BadLine, OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise AmxError(f"Cannot read {shard.name}: {cause}") from error
        except UnicodeError as error:
            raise AmxError(
                f"{shard.name} is not {self.spec.encoding} text: name its encoding, as in "
                "--encoding cp1252 or --encoding utf-16"
            ) from error

    def _records(self, shard: Shard) -> Iterator[Record]:
        with ExitStack() as cleanup:
            if self.spec.files:
                yield from file_records(self.spec.files, self.spec.columns[-1])
                return
            if shard.format is Format.PARQUET:
                reader = self._parquet_reader(shard, cleanup)
                keys = self._add_columns(reader.names, shard)
                # From Arrow to Arrow, unless the cells must be searched for a secret.
                is_copied = self._output is Format.PARQUET and not self.spec.is_secret
                yield from reader.records(keys if is_copied else reader.schema.names)
                return
            read = self._sheet_records if shard.format is Format.XLSX else self._text_records
            for record in read(shard, cleanup):
                yield _with_partition(record, shard) if shard.partition else record

    def _parquet_reader(self, shard: Shard, cleanup: ExitStack) -> "ParquetReader":
        from onnxruntime_ep_amx.jobs.parquet_input import ParquetReader

        return ParquetReader(shard.open(cleanup), shard.partition, is_alone=len(self.shards) == 1)

    def _sheet_records(self, shard: Shard, cleanup: ExitStack) -> Iterator[Record]:
        from onnxruntime_ep_amx.jobs.workbook_input import SheetReader

        if not self._sheet or self._sheet[0] is not shard:
            self._sheet = shard, SheetReader(shard.open(cleanup), self.spec, self._notices)
        self._add_columns(self._sheet[1].names, shard)
        yield from self._sheet[1]

    def _text_records(self, shard: Shard, cleanup: ExitStack) -> Iterator[Record]:
        format, text = shard.format, shard.open_text(cleanup, self.spec.encoding)
        start = _first_lines(text)
        if format is None and self.spec.lines:
            yield from self._line_records(_lines(start, text), shard)
        elif format is Format.JSONL or (not format and re.match(r"[\s\[]*[{\]]", "".join(start))):
            self.has_objects = True
            pieces = chain(start, iter(partial(text.readline, _PIECE), ""))
            yield from read_objects(pieces, self._notices)
            self.is_standard &= "not finite" not in self._notices.given
        else:
            yield from self._delimited_records(_lines(start, text), shard)

    def _line_records(self, lines: Iterable[str], shard: Shard) -> Iterator[Record]:
        (key,) = self._add_columns(self.spec.columns, shard)
        for number, line in enumerate(lines, 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_long(number)
            if line.isspace():
                self._notices.give("empty", f"empty lines are left out, the first on line {number}")
            else:
                cells = {key: line.rstrip("\r\n")}
                yield Record(number, cells, len(line), json.dumps(cells, ensure_ascii=False))

    def _delimited_records(self, lines: Iterator[str], shard: Shard) -> Iterator[Record]:
        column, given = self.spec.columns[-1], self.spec.header_line
        head: list[str] = []
        size = 0
        for line in islice(lines, (given or 0) + HEAD_LINES):
            head.append(line)
            size += len(line)
            is_shown = shard.is_pipe and (
                len(head) > given if given else _shows_header(head, column)
            )
            if is_shown or size > MAX_ROW_CHARACTERS:
                break
        header = self.header = with_row_names(find_header(head, column, given), head, column)
        if header.has_row_names:
            self._notices.give("names", "each row's first cell is its name, as R writes it")
        if header.start and not given:
            self._notices.give(
                "title",
                f"the header is on line {header.start + 1}, and the lines above it are left out; "
                "--header-line names another",
            )
        rest = chain(head[header.start :], lines)
        reader = DelimitedReader(rest, header, self.spec.quoting, self._notices)
        self._add_columns(reader.names, shard)
        self.quotes_all |= reader.quotes_all
        yield from reader
        self.is_standard &= reader.is_standard

    def _add_columns(self, names: list[str], shard: Shard) -> list[str]:
        """Joins a shard's columns to the others' by name, and returns the keys of its texts."""
        columns = dict(zip(unique(names), names, strict=True))
        columns |= {name: name for name in shard.partition if name not in columns}
        keys = [self._find(name, columns) for name in self.spec.columns]
        if self.columns and keys != [self.find(name) for name in self.spec.columns]:
            raise BadLine(f"it spells the column {keys[-1]!r} unlike the files before it")
        self.columns |= columns
        return keys

    def _find(self, name: str, columns: dict[str, str]) -> str:
        found = [key for key, spelled in columns.items() if spelled == name] or [
            key for key, spelled in columns.items() if plain_name(spelled) == plain_name(name)
        ]
        if len(found) != 1:
            problem = "more than one column" if found else "no column"
            present = ", ".join(map(repr, islice(columns.values(), 100)))
            if self.spec.is_secret:
                present = "not shown, as a file without a header has a text in their place"
            raise BadLine(f"The input has {problem} {name!r}. Its columns are {present}")
        return found[0]

    def _texts(self, record: Record, keys: list[str]) -> list[Text]:
        texts = []
        for key in keys:
            cell = record.cells.get(key)
            text = cell if type(cell) is str else as_model_text(cell, self._place(record), key)
            if isinstance(text, str) and not text.isascii() and HALF_CHARACTER.search(text):
                place = self._place(record)
                self._notices.give("half", f"{place} has half a character, scored as U+FFFD")
                text = HALF_CHARACTER.sub("\ufffd", text)
            texts.append(text)
        return texts

    def _place(self, record: Record) -> str:
        return f"{'row' if self.format and not self.format.is_text else 'line'} {record.number}"


def _with_partition(record: Record, shard: Shard) -> Record:
    added = {name: value for name, value in shard.partition.items() if name not in record.cells}
    if not added:
        return record
    members = [record.json[1:-1].strip(), as_json(added)[1:-1]] if record.json else []
    spelled = record.json and f"{{{', '.join(filter(None, members))}}}"
    return record._replace(cells={**record.cells, **added}, json=spelled)


def _first_lines(text: IO[str]) -> list[str]:
    """Up to the first that shows whether the file holds objects. The last may be unfinished."""
    start = []
    for piece in islice(iter(partial(text.readline, _PIECE), ""), HEAD_LINES):
        start.append(piece)
        if piece.strip("[ \t\r\n"):
            break
    if "\0" in "".join(start)[:2]:  # UTF-16 with no byte-order mark decodes without an error.
        raise UnicodeError
    return start


def _lines(start: list[str], text: IO[str]) -> Iterator[str]:
    read_line = partial(text.readline, MAX_ROW_CHARACTERS + 1)
    if start and not start[-1].endswith(("\r", "\n")):
        start = [*start[:-1], start[-1] + read_line()]
    return chain(start, iter(read_line, ""))


def _shows_header(head: list[str], column: str) -> bool:
    """A pipe may pause for hours, so its header is taken as soon as a row follows it."""
    if not head[-1].strip(",;|\t \r\n") or sum(line.count('"') for line in head[:-1]) % 2:
        return False
    header = find_header(head, column)
    return header.has(column) and header.end < len(head)
