"""The file formats, and the suffixes that name them."""

from enum import StrEnum
from pathlib import Path


class Format(StrEnum):
    CSV = "csv"
    TSV = "tsv"
    JSONL = "jsonl"
    PARQUET = "parquet"


_SUFFIXES = {f".{format}": format for format in Format} | {".ndjson": Format.JSONL}


def format_of(path: Path) -> Format | None:
    return _SUFFIXES.get(path.suffix.lower())
