"""JSON from the disk, checked by pydantic against annotations."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.notes import remembered

Record = TypeVar("Record")


def parse(schema: type[Record], stored: Mapping[str, Any], what: str, **given: Any) -> Record:
    """`stored` as a dataclass, with the fields that are `given`. Unknown keys are ignored.

    Importing pydantic would slow every start, so the verdict on each content is kept as a note.
    """
    fields = dataclasses.fields(schema)  # type: ignore[arg-type]
    fields = tuple(each for each in fields if each.name not in given)
    for each in fields:
        if each.name not in stored and each.default is each.default_factory:  # Both are MISSING.
            raise AmxError(f"{what} has no {each.name}")
    types = {each.name: each.type for each in fields if each.name in stored}
    values = {name: stored[name] for name in types}
    bad = remembered(
        ["bad fields", repr(types), values],
        lambda: [name for name, kind in types.items() if not has_type(values[name], kind)],
    )
    if bad:
        raise AmxError(f"{what} has a bad {bad[0]}")
    return schema(**values, **given)


def has_type(value: object, kind: Any) -> bool:
    from pydantic import ValidationError

    try:
        _adapter(kind).validate_python(value, strict=True)
    except ValidationError:
        return False
    return True


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
