"""Labels as texts of their own, which a model compares with the text."""

import numpy as np

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.text.spellings import Spellings, as_pairs

PLACEHOLDER = "{label}"


class LabelSentences:
    """Each spelling, in the template."""

    def __init__(self, spellings: Spellings, template: str) -> None:
        if template.count(PLACEHOLDER) != 1 or "{text}" in template:
            raise AmxError(
                "This model reads the text and each label apart, so its template must hold "
                f"{PLACEHOLDER} once and no {{text}}, as 'This is about {PLACEHOLDER}.' does"
            )
        named, name_of = as_pairs(spellings), dict[str, str]()
        for name, spelling in named:
            if (other := name_of.setdefault(spelling, name)) != name:
                raise AmxError(f"The labels {other!r} and {name!r} are both spelled {spelling!r}")
        self.names = [name for name, _ in named]
        self.texts = [template.replace(PLACEHOLDER, spelling) for _, spelling in named]
        self._firsts = np.cumsum([0, *map(len, spellings.values())])[:-1]

    def best_of_each_label(self, logits: Floats) -> Floats:
        """From [texts, sentences] to [texts, labels]."""
        return np.maximum.reduceat(logits, self._firsts, axis=1)
