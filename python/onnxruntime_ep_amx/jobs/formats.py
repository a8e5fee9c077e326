"""The file formats, and the suffixes that name them."""

from enum import StrEnum
from pathlib import Path


class Format(StrEnum):
    CSV = "csv"
    TSV = "tsv"
    JSONL = "jsonl"
    PARQUET = "parquet"
    XLSX = "xlsx"

    @property
    def is_delimited(self) -> bool:
        return self in (Format.CSV, Format.TSV)

    @property
    def is_text(self) -> bool:
        """Any other cannot be printed, and cannot grow."""
        return self not in (Format.PARQUET, Format.XLSX)


class Quoting(StrEnum):
    """What a quotation mark means in a delimited file."""

    STANDARD = "standard"
    BACKSLASH = "backslash"
    NONE = "none"


_SUFFIXES = {f".{format}": format for format in Format} | {".ndjson": Format.JSONL}
_ONLY_READ = {".json": Format.JSONL, ".xlsm": Format.XLSX}


def format_of(suffix: str) -> Format | None:
    return _SUFFIXES.get(suffix.lower())


def input_format(suffix: str) -> Format | None:
    return format_of(suffix) or _ONLY_READ.get(suffix)


def content_suffix(path: Path) -> str:
    """The suffix that says what a file holds, which in `a.csv.gz` is `.csv`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
