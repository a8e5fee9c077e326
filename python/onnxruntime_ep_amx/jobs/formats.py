"""The file formats, and the suffixes that name them."""

from enum import StrEnum
from pathlib import Path


class Format(StrEnum):
    CSV = "csv"
    TSV = "tsv"
    JSONL = "jsonl"
    PARQUET = "parquet"

    @property
    def is_delimited(self) -> bool:
        return self in (Format.CSV, Format.TSV)


class Quoting(StrEnum):
    """What a quotation mark means in a delimited file."""

    STANDARD = "standard"
    BACKSLASH = "backslash"
    NONE = "none"


_SUFFIXES = {f".{format}": format for format in Format} | {".ndjson": Format.JSONL}


def format_of(suffix: str) -> Format | None:
    return _SUFFIXES.get(suffix.lower())


def content_suffix(path: Path) -> str:
    """The suffix that says what a file holds, which in `a.csv.gz` is `.csv`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
