"""An input whose rows are files, as images are: the files that folders and patterns stand for."""

import glob
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from onnxruntime_ep_amx.jobs.data_sets import is_data_set, natural_order
from onnxruntime_ep_amx.jobs.formats import content_suffix, input_format
from onnxruntime_ep_amx.jobs.rows import Record
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.terminal import printable

_HIDDEN = (".", "__MACOSX", "@eaDir")  # The last two hold stubs and thumbnails of the other files.


def typed_files(names: Sequence[str], suffixes: Collection[str]) -> list[Path]:
    """A file that is named is taken, whatever its suffix."""
    files = []
    for name in names:
        if _is_table(path := Path(name)):
            raise AmxError(
                f"{name} is a table: to take the files that it lists, use --input {name}"
            )
        if not (path.exists() or is_data_set(path)):
            raise AmxError(f"There is no file or folder {name}")
        if not (found := _within(path, suffixes) if is_data_set(path) else [path]):
            raise _none_in(path, suffixes)
        files += found
    return files


def input_files(path: Path, suffixes: Collection[str]) -> list[Path]:
    """Empty if the input is a table, whose cells then name them."""
    if not is_data_set(path):
        return [path] * (path.suffix.lower() in suffixes and path.exists())
    if not (files := _within(path, suffixes)) and not any(map(_is_table, _all_within(path))):
        raise _none_in(path, suffixes)
    return files


def file_records(files: Sequence[Path], key: str) -> Iterator[Record]:
    for number, name in enumerate(map(str, files), 1):
        yield Record(number, {key: name}, len(name), json.dumps({key: name}, ensure_ascii=False))


def _within(path: Path, suffixes: Collection[str]) -> list[Path]:
    found = _all_within(path)
    files = [file for file in found if file.suffix.lower() in suffixes]
    if files and (others := [file for file in found if file.suffix.lower() not in suffixes]):
        log.warning(printable(f"Files of other kinds, left out: {len(others):,}, as {others[0]}"))
    return files


def _all_within(path: Path) -> list[Path]:
    """In the order of their names, where `2.jpg` comes before `10.jpg`."""
    matches = [path] if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    return sorted({file for match in matches for file in _walk(match)}, key=natural_order)


def _walk(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Follows links to folders, unless one leads back to a folder `above`."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:
        for entry in path.iterdir():
            if not entry.name.startswith(_HIDDEN):
                yield from _walk(entry, above | {real})


def _is_table(path: Path) -> bool:
    return input_format(content_suffix(path)) is not None


def _none_in(path: Path, suffixes: Collection[str]) -> AmxError:
    return AmxError(f"There is no file in {path} that ends in {', '.join(suffixes)}")
