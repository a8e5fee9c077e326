"""The files of a folder or a pattern, and the columns that folders such as `lang=de` give them."""

import fnmatch
import glob
import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from onnxruntime_ep_amx.jobs.formats import Format, content_suffix, input_format
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.terminal import printable

Partition = Mapping[str, str | int | None]

_WILDCARD = re.compile(r"[*?[]")
_HIDDEN = re.compile(r"\.|~\$|_[^=]*$")  # Excel's lock files start with ~$.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # `007` is text.
_MISSING = "__HIVE_DEFAULT_PARTITION__"


def is_data_set(path: Path) -> bool:
    return path.is_dir() or _is_pattern(path)


def find_files(path: Path) -> dict[Path, Partition]:
    """In the order of their names, where `part-2` comes before `part-10`."""
    files = _in_folder(path) if path.is_dir() else _matching(path)
    # Spark leaves an empty file for a part without rows.
    files = [file for file in files if file.stat().st_size] or files
    if not files:
        raise AmxError(
            f"There is no file to read in {path}. Of the folders in a folder, only those named as "
            "in lang=de are read: a quoted pattern such as 'data/**/*.parquet' reaches the others"
        )
    formats = sorted({input_format(suffix) or suffix[1:] for suffix in map(content_suffix, files)})
    if len(formats) > 1 and any(map(_format, files)):
        raise AmxError(
            f"{path} holds files of several formats ({', '.join(formats)}): choose one with a "
            f"quoted pattern, such as --input '{files[0].parent}/*{files[0].suffix}'"
        )
    return _partitions(sorted(files, key=natural_order), _root(path))


def would_hold(path: Path, file: Path) -> bool:
    """Whether a file that is yet to be written would be one of the data set's."""
    if _is_pattern(path):
        file, pattern = file.absolute(), path.absolute()
        if "**" in pattern.parts:
            return fnmatch.fnmatchcase(str(file), str(pattern).replace("**/", "*"))
        return file.match(str(pattern))
    folder, root = file.resolve().parent, path.resolve()
    return folder.is_relative_to(root) and all("=" in it for it in folder.relative_to(root).parts)


def _in_folder(folder: Path) -> list[Path]:
    if (folder / "_delta_log").is_dir():
        raise AmxError(
            f"{folder} is a Delta table, whose files also hold its deleted rows: save it as Parquet"
        )
    visible = list(_visible(folder))
    files = [file for file in visible if file.is_file()]
    files = (
        [file for file in files if _format(file) not in (None, Format.XLSX)]
        or [file for file in files if _format(file)]
        or [file for file in files if content_suffix(file) == ".txt"]
    )
    if files and (others := sorted(str(it.relative_to(folder)) for it in {*visible} - {*files})):
        log.warning(printable(f"{folder}: left out of the input: {', '.join(others)}"))
    return files


def _visible(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if not _HIDDEN.match(entry.name):
            yield from _visible(entry) if "=" in entry.name and entry.is_dir() else [entry]


def _matching(pattern: Path) -> list[Path]:
    """A wildcard stands for no hidden name, unless it is spelled as one, as in `_*.csv`."""
    spelled = [part for part in pattern.parts if _HIDDEN.match(part)]

    def is_hidden(name: str) -> bool:
        return bool(_HIDDEN.match(name)) and not any(fnmatch.fnmatch(name, it) for it in spelled)

    matches = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    return [file for file in matches if file.is_file() and not any(map(is_hidden, file.parts))]


def _partitions(files: list[Path], root: Path) -> dict[Path, Partition]:
    """A column holds integers if all its values are."""
    named = {file: dict(_named_folders(file.relative_to(root))) for file in files}
    partitions: dict[Path, dict[str, str | int | None]] = {file: {} for file in files}
    for name in dict.fromkeys(name for values in named.values() for name in values):
        values = [named[file].get(name) for file in files]
        kind = int if all(value is None or _INTEGER.fullmatch(value) for value in values) else str
        for file, value in zip(files, values, strict=True):
            partitions[file][name] = None if value is None else kind(value)
    return dict(partitions)


def _named_folders(file: Path) -> Iterator[tuple[str, str | None]]:
    for folder in file.parent.parts:
        name, is_named, value = folder.partition("=")
        if name and is_named:
            yield _decoded(name), None if value == _MISSING else _decoded(value)


def _decoded(name: str) -> str:
    try:
        return unquote(name, errors="strict").encode().decode()
    except UnicodeError:
        raise AmxError(
            f"A folder of the input has {name!a} in its name, and that is not UTF-8"
        ) from None


def _root(path: Path) -> Path:
    """The folder itself, or a pattern's up to its first wildcard."""
    fixed = takewhile(lambda part: not _WILDCARD.search(part), path.parts)
    return path if path.is_dir() else Path(*fixed)


def _is_pattern(path: Path) -> bool:
    return bool(_WILDCARD.search(str(path))) and not path.exists()


def _format(file: Path) -> Format | None:
    return input_format(content_suffix(file))


def natural_order(file: Path) -> tuple[str, Path]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)), file
