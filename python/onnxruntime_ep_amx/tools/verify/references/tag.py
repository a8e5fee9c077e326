"""A token classifier in transformers' pipeline.

The pipeline knows words only from WordPiece, and no scheme but BIO. Both are made up for here, on
purpose with none of the code that finds our own entities.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import regex
import torch
import transformers
from tokenizers.models import WordPiece

from onnxruntime_ep_amx.tasks.tag import TagOptions, TagTask, token_scores
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.tools.verify import comparison, loading
from onnxruntime_ep_amx.tools.verify.formatting import Formatted
from onnxruntime_ep_amx.tools.verify.libraries import (
    Library,
    Overrides,
)
from onnxruntime_ep_amx.tools.verify.loading import Files
from onnxruntime_ep_amx.tools.verify.reference import Result

_UNSPACED = regex.compile(
    r"(?V1)[\p{L}&&[\p{Line_Break=Complex_Context}\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}"
    r"\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Javanese}\p{Balinese}]]"
)
_LETTER = regex.compile(r"[\p{L}\p{N}]")
_MARK = regex.compile(r"[\p{M}\p{Join_Control}\N{SOFT HYPHEN}\N{WORD JOINER}]")
_CHARACTER_BEFORE = regex.compile(rf"(?s)(?<=(.)({_MARK.pattern}*))")
_VISIBLE = regex.compile(r"(?s)\S(.*\S)?")

# A word's place in an entity, in the letters of BIOES.
_PLACES = dict(zip("BIMELSUW", "BIIEESSS", strict=True))
_ENTITY = regex.compile("S|B?I*E|B?I+|B")


class Comparison(comparison.WindowedComparison[TagTask]):
    def open_library(self, files: Files, overrides: Overrides) -> Library:
        return TokenPipeline(files, len(self.task.labels), overrides)

    def run_exported(self, encoded: list[Encoded]) -> list[Result]:
        task, results = self.task, []
        found = task.compute(encoded, TagOptions()).results
        for text, entities in zip(encoded, found, strict=True):
            windows = list(task.windows.split(text.text))
            rows = [window.row for window in windows]
            ids = [id for row in rows for id in row.ids]
            scores = np.concatenate([*map(token_scores, windows, task.run(rows))]).ravel()
            results.append(Result(ids, scores, [(it.label, it.start, it.end) for it in entities]))
        return results

    def agreement(self, true_labels: Sequence[int] | None) -> dict[str, str]:
        return {"The same entities": self.same_answers()}


class TokenPipeline(Library):
    """Its scores are those of every token, since entities come and go with the closest tie."""

    name = "transformers' pipeline"

    def __init__(self, files: Files, labels: int, overrides: Overrides) -> None:
        self.tokenizer = loading.load_tokenizer(files)
        self.network = loading.load_token_classifier(files, labels)
        trained = json.loads((files.nearest("config.json") / "config.json").read_bytes())
        names = trained.get("id2label", {})
        if names := overrides.get("label_names") or [names[key] for key in sorted(names, key=int)]:
            self.network.config.id2label = dict(enumerate(names))
        self._pipeline: Any = WordPipeline(
            model=self.network, tokenizer=self.tokenizer, device="cpu"
        )  # type: ignore[no-untyped-call]

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        pipeline, (text,) = self._pipeline, formatted.texts
        overlap = (self.max_tokens - self.tokenizer.num_special_tokens_to_add()) // 4
        before, _, after = pipeline._sanitize_parameters(
            aggregation_strategy="first", stride=overlap
        )
        windows = [pipeline.forward(each) for each in pipeline.preprocess(text, **before)]
        found = pipeline.postprocess(windows, **after)
        self.answer = [(each["entity_group"], each["start"], each["end"]) for each in found]
        self.ids = [id for w in windows for id in w["input_ids"][w["attention_mask"] == 1].tolist()]
        logits = torch.cat([w["logits"][w["special_tokens_mask"] == 0] for w in windows])
        return logits.softmax(-1).flatten()


class WordPipeline(transformers.TokenClassificationPipeline):
    model: Any
    tokenizer: Any

    def preprocess(self, sentence: str, **options: Any) -> Any:  # type: ignore[override]
        """Adds the tokenizer's word numbers, which the pipeline hands on with each window."""
        whole = self.tokenizer(sentence, truncation=True, **options["tokenizer_params"])
        windows = super().preprocess(sentence, **options)  # type: ignore[no-untyped-call]
        for window, encoding in zip(windows, whole.encodings, strict=True):
            yield window | {"word_ids": encoding.word_ids}

    def gather_pre_entities(  # type: ignore[override]
        self, text: str, ids: Any, scores: Any, offsets: Any, is_special: Any, *_: Any, **given: Any
    ) -> list[dict[str, Any]]:
        """The tokens that hold more than white space, each marked if it continues a word."""
        word_ids, spellings = given["word_ids"], self.tokenizer.convert_ids_to_tokens(ids.tolist())
        tokens: list[dict[str, Any]] = []
        for index, (start, end) in enumerate(offsets.tolist()):
            visible = _VISIBLE.search(text, start, end)
            if is_special[index] or not visible or spellings[index] == "▁":
                continue
            token = {"index": index, "start": visible.start(), "end": visible.end()}
            token |= {"word": spellings[index], "scores": scores[index], "is_subword": False}
            previous = tokens[-1] if tokens else {"index": -1}
            if tokens:
                same_word = word_ids[previous["index"]] == word_ids[index]
                token["is_subword"] = self._joins(text, previous["end"], token["start"], same_word)
            after_blank = previous["index"] < index - 1 and word_ids[index - 1] == word_ids[index]
            is_letter = _LETTER.match(visible[0]) and not _UNSPACED.match(visible[0])
            if after_blank and is_letter:  # That space is the word's first token.
                token["scores"] = scores[index - 1]
            tokens.append(token)
        return tokens

    def aggregate_words(self, entities: list[Any], aggregation_strategy: Any) -> list[Any]:
        return super().aggregate_words(entities, aggregation_strategy) if entities else []

    def group_entities(self, entities: list[Any]) -> list[Any]:
        tags = _places_and_types([*self.model.config.id2label.values()])
        groups = []
        for type, run in groupby(entities, key=lambda word: tags[word["entity"]][1]):
            words = list(run)
            for match in _ENTITY.finditer("".join(tags[word["entity"]][0] for word in words)):
                group = self.group_sub_entities(words[match.start() : match.end()])
                groups.append(group | {"entity_group": "O" if type == "o" else type})
        return groups

    def _joins(self, text: str, end: int, start: int, same_word: bool) -> bool:
        if regex.search(r"\s", text[end:start]):
            return False
        if start < end or _MARK.match(text, start):
            return True
        before, marks = _CHARACTER_BEFORE.match(text, end).groups()
        if _UNSPACED.search(before + text[start]):
            return False
        if isinstance(self.tokenizer.backend_tokenizer.model, WordPiece):
            return same_word
        return bool(_LETTER.match(before) and _LETTER.match(text, start) and (same_word or marks))


def _places_and_types(labels: Sequence[str]) -> dict[str, tuple[str, str]]:
    named = [label for label in labels if label.upper() != "O"]
    forms = (
        {it: (it[0], it[2:]) for it in named if it[1:2] in ("-", "_")},
        {it: (it[-1], it[:-2]) for it in named if it[-2:-1] in ("-", "_")},
        {it: (it, "ENTITY") for it in named},
    )
    plain = {label: ("I", label) for label in labels}
    for form in forms:
        tags = {it: (_PLACES[a.upper()], b) for it, (a, b) in form.items() if a.upper() in _PLACES}
        is_bio = any(label.startswith(("B-", "I-")) for label in tags)
        if is_bio or (2 * len(tags) > len(named) and any(form[it][0] in "BIbi" for it in tags)):
            return plain | tags
    return plain
