"""An output file that grows a window at a time, and that an interrupted job can continue."""

import json
import os
from pathlib import Path
from typing import Any

from onnxruntime_ep_amx.folder import read_json
from onnxruntime_ep_amx.jobs.formats import Format, format_of
from onnxruntime_ep_amx.jobs.table import Table, address, identifier, literal
from onnxruntime_ep_amx.messages import AmxError, notice

_PARQUET_TYPES = {"label": "VARCHAR", "score": "FLOAT", "embedding": "FLOAT[]"}
_PARQUET_GROUP_ROWS = 2048  # What the writer holds in memory.


def output_format(path: Path) -> Format:
    if (format := format_of(path)) is None:
        raise AmxError(f"The output {path} must end in .csv, .tsv, .jsonl or .parquet")
    return format


class OutputFile:
    """Beside the file stands a record of the job and of how much of the file is finished.

    Parquet cannot be appended to, so its results collect in a file of their own, and join the
    input's columns at the end.
    """

    def __init__(self, path: Path, job: dict[str, Any], resume: bool) -> None:
        self._path, self._job = path, job
        self._record = _beside(path, "resume")
        self._lines = _beside(path, "scores") if format_of(path) is Format.PARQUET else path
        self.rows = self._size = 0
        record = read_json(self._record) if self._record.exists() else {}
        if record.get("rows"):
            self._continue(record, resume)
        elif resume:
            notice(f"{path} has no unfinished job: starting from the first row")

    @property
    def has_header(self) -> bool:
        return self._size > 0

    def append(self, text: str, rows: int) -> None:
        if not self._size:
            self._save_record()  # No half-written output ever looks finished.
        with self._lines.open("ab") as file:
            file.truncate(self._size)  # A killed job may have left half a window.
            size = file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        self.rows, self._size = self.rows + rows, self._size + size
        self._save_record()

    def finish(self, table: Table, result_names: list[str]) -> None:
        if self._lines != self._path:
            self._write_parquet(table, result_names)
        self._record.unlink()
        if self._lines != self._path:
            self._lines.unlink()

    def _continue(self, record: dict[str, Any], resume: bool) -> None:
        start_again = f"delete {self._record} to start again"
        if not resume:
            raise AmxError(f"{self._path} is unfinished: add --resume, or {start_again}")
        changed = [key for key, value in self._job.items() if record.get(key) != value]
        if changed:
            raise AmxError(f"{self._path} was begun with another {changed[0]}: {start_again}")
        self.rows, self._size = record["rows"], record["bytes"]
        if self._size > (self._lines.stat().st_size if self._lines.exists() else 0):
            raise AmxError(f"{self._lines} has lost finished rows: {start_again}")

    def _save_record(self) -> None:
        staged = _beside(self._record, "partial")
        with staged.open("w") as file:
            json.dump({**self._job, "rows": self.rows, "bytes": self._size}, file)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(self._record)

    def _write_parquet(self, table: Table, result_names: list[str]) -> None:
        kept = ", ".join(
            f"{column.typed} AS {identifier(column.name or f'column{index}')}"
            for index, column in enumerate(table.columns)
        )
        types = {name: _PARQUET_TYPES[name.rpartition("_")[2]] for name in result_names}
        staged = _beside(self._path, "partial")
        with self._lines.open("rb") as results:
            table.database.execute(f"""
                COPY (
                    FROM (SELECT {kept} FROM {table.source}) POSITIONAL JOIN read_json(
                        {literal(address(results))}, format = 'newline_delimited', columns = {types}
                    )
                ) TO {literal(staged.absolute())}
                (FORMAT parquet, ROW_GROUP_SIZE {_PARQUET_GROUP_ROWS}, USE_TMP_FILE false)
            """)
        staged.replace(self._path)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")
