"""What a token classifier's labels say: an entity's type, and a word's place in that entity.

One reading serves IO, IOB1, BIO, IOE, BIOES, BILOU, BMES and BMEWO, as no letter has two meanings.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

_OUTSIDE = "O"
_UNTYPED = "ENTITY"  # Where the labels are only B, I and the like.
_OPENING, _INSIDE, _CLOSING, _SINGLE = "B", "IM", "EL", "SUW"

_PLACE = f"(?P<place>(?i:[{_OPENING}{_INSIDE}{_CLOSING}{_SINGLE}]))"
_PREFIXED = re.compile(f"{_PLACE}[-_](?P<type>.+)")
_FORMS = (_PREFIXED, re.compile(f"(?P<type>.+)[-_]{_PLACE}"), re.compile(f"{_PLACE}(?P<type>)"))


class Tag(NamedTuple):
    type: str | None  # None is outside of any entity.
    opens: bool = False
    closes: bool = False


def read_tags(labels: Sequence[str]) -> list[Tag]:
    """The labels are read together: among plain names, E-MAIL is one too, and not MAIL's end."""
    form = max(_FORMS, key=lambda form: _support(form, labels))
    if not _support(form, labels):
        return [Tag(None if label == _OUTSIDE else label) for label in labels]
    return [_tag(label, form.fullmatch(label)) for label in labels]


def _support(form: re.Pattern[str], labels: Sequence[str]) -> int:
    """How many labels have that form, or 0 if it looks like chance, as in HEPATITIS_B."""
    named = [label for label in labels if label.upper() != _OUTSIDE]
    places = [match["place"].upper() for match in map(form.fullmatch, named) if match]
    is_usual = form is _PREFIXED and any(label.startswith(("B-", "I-")) for label in labels)
    is_scheme = is_usual or ({"B", "I"} & set(places) and 2 * len(places) > len(named))
    return len(places) if is_scheme else 0


def _tag(label: str, match: re.Match[str] | None) -> Tag:
    type, place = (match["type"] or _UNTYPED, match["place"].upper()) if match else (label, "I")
    if type.upper() == _OUTSIDE:
        return Tag(None)
    return Tag(type, opens=place in _OPENING + _SINGLE, closes=place in _CLOSING + _SINGLE)
