"""Classifier, Reranker, Embedder, TokenClassifier and Generator: a model, used on texts."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.reply import FinishReason, Reply
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.on_demand import exported_folder, full_name, is_on_hub
from onnxruntime_ep_amx.running.batching import TOKEN_BUDGET
from onnxruntime_ep_amx.running.entities import Entity
from onnxruntime_ep_amx.running.language_model import LanguageModel
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.running.tagger import Tagger, model_class
from onnxruntime_ep_amx.stored.changes import Fingerprint, fingerprint
from onnxruntime_ep_amx.stored.folder import CONFIG_FILE, StrPath
from onnxruntime_ep_amx.text.chat import is_conversation
from onnxruntime_ep_amx.text.encoding import Encoded, Input, Text, special_tokens_warning
from onnxruntime_ep_amx.text.spellings import Labels, read_spellings

Batch = Mapping[str, NDArray[Any]]
ModelT = TypeVar("ModelT", bound=Model)


@dataclass(frozen=True)
class Prediction:
    """The best label and its score, all scores and logits, and whether the text was cut."""

    label: str
    score: float
    scores: dict[str, float]
    truncated: bool
    logits: dict[str, float] = field(default_factory=dict)


class Completion(str):
    """A reply's text, which also says why it ended and how many tokens it took."""

    finish_reason: FinishReason | None
    prompt_tokens: int
    completion_tokens: int


class _Opened(NamedTuple):
    model: Model
    process: int
    folder: Path
    export: Fingerprint | None  # Which one the folder held.


class _Task(Generic[ModelT]):
    _TASK: ClassVar[str]

    def __init__(
        self,
        model: StrPath | None = None,
        *,
        revision: str | None = None,
        threads: int | None = None,
        max_tokens: int | None = None,
        special_tokens: bool = False,
        kv_cache_mb: float | None = None,
        template: str | None = None,
        labels: Labels | None = None,
        folder: StrPath | None = None,
    ) -> None:
        """
        Args:
            model: An exported folder, or else a checkpoint's folder or hub name, which is exported
                into the cache on its first use.
            revision: A hub model's branch, tag or commit. Left out, the one that was first used.
            threads: Left out, the CPUs that this process may use.
            max_tokens: Where texts are cut. Left out, the export's.
            special_tokens: Lets texts that you have formatted yourself spell special tokens.
            kv_cache_mb: The most memory in which a causal model keeps the starts of texts for later
                calls. 0 turns that off. Left out, a quarter of the process's limit, up to 2,048.
            template: For a language model as a Classifier: a prompt that holds {text}.
            labels: The answers to that prompt: a list of names, or each name's spellings.
            folder: Another name for `model`.
        """
        given = [each for each in (model, folder) if each is not None]
        if len(given) != 1:
            raise TypeError(f"{type(self).__name__} takes one model")
        self._name = full_name(given[0])
        if self._TASK != "classify" and not (template is None and labels is None):
            raise TypeError(f"{type(self).__name__} takes no template and no labels")
        self._options: dict[str, Any] = {
            "threads": threads,
            "max_tokens": max_tokens,
            "special_tokens": special_tokens,
            "kv_cache_mb": kv_cache_mb,
            "template": template,
            "labels": None if labels is None else read_spellings(labels),
        }
        self._said_in_job: set[str] = set()
        self._opened: _Opened | None = self._open(self._folder(revision))
        self._commit = self.revision if is_on_hub(self._name) else None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the model's name, its commit and the options, and no weights."""
        return vars(self) | {"_opened": None, "_said_in_job": set()}

    @property
    def _model(self) -> ModelT:
        """A copy opens it on its first use: a pool would hang on an error while it unpickles."""
        opened = self._opened
        if opened is None:
            opened = self._opened = self._open(self._folder(self._commit))
        elif opened.process != os.getpid():
            # A forked child lacks the session's threads, and may find their locks taken. It opens
            # its own, unless the folder no longer holds the parent's model.
            is_there = _export_in(opened.folder) == opened.export
            opened = self._open(opened.folder) if is_there else opened._replace(process=os.getpid())
            self._opened = opened
        return cast(ModelT, opened.model)

    def _folder(self, revision: str | None) -> Path:
        task = self._TASK if self._options["labels"] is None else "generate"
        return exported_folder(self._name, task, revision)

    def _open(self, folder: Path) -> _Opened:
        export = _export_in(folder)
        given = {name: value for name, value in self._options.items() if value is not None}
        model = model_class(self._TASK)(folder, self._TASK, **given)
        return _Opened(model, os.getpid(), folder, export)

    @property
    def revision(self) -> str | None:
        """The commit that the model was exported from, if it came from the hub."""
        return self._model.manifest.revision

    @property
    def labels(self) -> list[str]:
        """In the order of the logits. An embedder has none."""
        return list(self._model.labels)

    @property
    def max_tokens(self) -> int:
        return self._model.max_tokens

    @property
    def back_end(self) -> str:
        return self._model.back_end

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} {self._name!r}: {self._gives()}, "
            f"up to {self.max_tokens} tokens, on {self.back_end}>"
        )

    def _gives(self) -> str:
        return f"{len(self.labels)} labels" if self.labels else f"{self._model.width} dimensions"

    def _encode(
        self,
        inputs: Iterable[Input],
        instruction: str | None,
        prompt_name: str | None = None,
        *,
        in_job: bool = False,
    ) -> list[Encoded]:
        """A call gives each warning once, and so does a job, which calls for every batch."""
        encoded = self._model.encode(inputs, instruction, prompt_name)
        warnings, total = {}, len(encoded)
        if spelling := sum(row.spells_special for row in encoded):
            warnings["special"] = special_tokens_warning(spelling, total)
        if cut := sum(row.truncated for row in encoded):
            warnings["cut"] = f"{cut} of {total} texts were truncated to {self.max_tokens} tokens"
        for kind, warning in warnings.items():
            if not in_job:
                log.warning(warning)
            elif kind not in self._said_in_job:
                self._said_in_job.add(kind)
                log.warning(f"In one batch, and maybe in later ones: {warning}")
        return encoded

    def _run(
        self,
        inputs: Iterable[Input],
        instruction: str | None,
        prompt_name: str | None = None,
        *,
        in_job: bool = False,
    ) -> Floats:
        return self._model.run(self._encode(inputs, instruction, prompt_name, in_job=in_job))

    def _extend(self, batch: Batch, scores: Floats) -> Batch:
        names = self._model.column_names(beside=list(batch))
        return {**batch, **dict(zip(names, self._model.columns(scores), strict=True))}


class Classifier(_Task[Model]):
    """Labels texts, pairs of texts or conversations."""

    _TASK = "classify"

    def predict(
        self, texts: Iterable[Text | Sequence[Text]], instruction: str | None = None
    ) -> list[Prediction]:
        """`instruction` fills the template's {instruction}."""
        labels = self._model.labels
        encoded = self._encode(map(_as_input, _listed(texts)), instruction)
        logits = self._model.run(encoded)
        scores = self._model.scores(logits)
        return [
            Prediction(
                labels[best],
                its_scores[best],
                dict(zip(labels, its_scores, strict=True)),
                row.truncated,
                dict(zip(labels, its_logits, strict=True)),
            )
            for row, best, its_scores, its_logits in zip(
                encoded, scores.argmax(1), scores.tolist(), logits.tolist(), strict=True
            )
        ]

    def __call__(self, batch: Batch, column: str = "text", instruction: str | None = None) -> Batch:
        """For Ray Data's `map_batches`: adds `label` and `score`."""
        logits = self._run(([text] for text in _listed(batch[column])), instruction, in_job=True)
        return self._extend(batch, self._model.scores(logits))


class Reranker(_Task[Model]):
    """Scores how well documents answer a query."""

    _TASK = "rerank"

    def score(
        self,
        query: Text,
        documents: Iterable[Text],
        instruction: str | None = None,
        *,
        raw: bool = False,
    ) -> Floats:
        """Each document's relevance, as the checkpoint scores it. With `raw`, its logit."""
        logits = self._run(([query, text] for text in _listed(documents)), instruction)
        return self._model.scores(logits, raw=raw)[:, 0]

    def __call__(
        self,
        batch: Batch,
        column: str = "document",
        query_column: str = "query",
        instruction: str | None = None,
        *,
        raw: bool = False,
    ) -> Batch:
        """For Ray Data's `map_batches`: adds `score`."""
        pairs = zip(_listed(batch[query_column]), _listed(batch[column]), strict=True)
        logits = self._run(pairs, instruction, in_job=True)
        return self._extend(batch, self._model.scores(logits, raw=raw))


class Embedder(_Task[Model]):
    """Turns texts into vectors."""

    _TASK = "embed"

    def encode(
        self,
        texts: Iterable[Text],
        instruction: str | None = None,
        dimensions: int | None = None,
        *,
        prompt_name: str | None = None,
        normalize: bool = True,
    ) -> Floats:
        """
        Args:
            instruction: What a query is to retrieve. Documents take none.
            dimensions: Keeps the first ones.
            prompt_name: One of the checkpoint's prompts, in place of its default one.
            normalize: False gives the vectors at the length that the checkpoint gives them.
        """
        vectors = self._run(([text] for text in _listed(texts)), instruction, prompt_name)
        return self._model.scores(vectors, dimensions, normalize=normalize)

    def __call__(
        self,
        batch: Batch,
        column: str = "text",
        instruction: str | None = None,
        dimensions: int | None = None,
        *,
        prompt_name: str | None = None,
        normalize: bool = True,
    ) -> Batch:
        """For Ray Data's `map_batches`: adds `embedding`."""
        texts = ([text] for text in _listed(batch[column]))
        vectors = self._run(texts, instruction, prompt_name, in_job=True)
        return self._extend(batch, self._model.scores(vectors, dimensions, normalize=normalize))


class TokenClassifier(_Task[Tagger]):
    """Finds entities. A text longer than `max_tokens` is covered in overlapping windows."""

    _TASK = "tag"

    def predict(self, texts: Iterable[str]) -> list[list[Entity]]:
        return self._model.entities(self._encode(([text] for text in _listed(texts)), None))

    def __call__(self, batch: Batch, column: str = "text") -> Batch:
        """For Ray Data's `map_batches`: adds `entities`."""
        texts = self._encode(([text] for text in _listed(batch[column])), None, in_job=True)
        found = ([asdict(entity) for entity in each] for each in self._model.entities(texts))
        (name,) = self._model.column_names(beside=list(batch))
        return {**batch, name: np.fromiter(found, object)}


class Generator(_Task[LanguageModel]):
    """Continues a text, or answers a conversation. Both share `max_tokens` with the reply."""

    _TASK = "generate"

    def generate(
        self,
        prompt: Text,
        max_new_tokens: int | None = 256,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Completion:
        """
        Args:
            max_new_tokens: None runs to the end of the context.
            temperature: 0 takes the most likely token each time.
            top_p: Samples among the most likely tokens whose probabilities add up to this.
            seed: Makes sampling repeatable.
            stop: The reply ends before the first of these.
        """
        reply, pieces = self._start(prompt, Options(max_new_tokens, temperature, top_p, seed, stop))
        text = Completion("".join(pieces))
        text.finish_reason = reply.finish_reason
        text.prompt_tokens, text.completion_tokens = reply.prompt_tokens, reply.completion_tokens
        return text

    def stream(
        self,
        prompt: Text,
        max_new_tokens: int | None = 256,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Iterator[str]:
        """The text of `generate`, in pieces. The model runs only while they are being taken."""
        return self._start(prompt, Options(max_new_tokens, temperature, top_p, seed, stop))[1]

    def _gives(self) -> str:
        return f"a vocabulary of {self._model.vocab_size}"

    def _start(self, prompt: Text, options: Options) -> tuple[Reply, Iterator[str]]:
        encoded = self._model.prompt(prompt)
        if encoded.spells_special:
            log.warning(special_tokens_warning(1, 1))
        engine, is_chat = Engine(self._model, prefill_tokens=TOKEN_BUDGET), is_conversation(prompt)
        reply = engine.add(encoded.ids, replace(options, is_message=is_chat))
        return reply, self._pieces(engine, reply, is_chat=is_chat)

    def _pieces(self, engine: Engine, reply: Reply, *, is_chat: bool) -> Iterator[str]:
        while engine:
            yield from (delta.text for delta in engine.step() if delta.text)
        if reply.finish_reason == "max_new_tokens":
            log.warning(f"The reply was cut at max_new_tokens, {reply.completion_tokens:,}")
        elif reply.finish_reason == "context":
            log.warning(f"The reply was cut where the context ends, at {self._model.context}")
        elif reply.finish_reason == "end" and not (reply.text or is_chat):
            can_chat = self._model.manifest.chat_template is not None
            hint = ". To have it answered, pass it as a conversation (--chat)" if can_chat else ""
            log.warning(f"The model ends the text right after the prompt{hint}")


def _export_in(folder: Path) -> Fingerprint | None:
    return fingerprint(folder / CONFIG_FILE)


def _listed(items: Iterable[Any]) -> list[Any]:
    """A lone string is one text, and a lone conversation too."""
    if isinstance(items, str) or is_conversation(items):
        return [items]
    if isinstance(items, Mapping) or hasattr(items, "columns"):  # Both iterate over their names.
        raise AmxError(f'Give the texts, as in table["text"], not a whole {type(items).__name__}')
    # Arrow and pandas hand a conversation over as an array.
    return [item.tolist() if isinstance(item, np.ndarray) else item for item in items]


def _as_input(item: Any) -> Input:
    single = isinstance(item, str | bytes | Mapping) or is_conversation(item)
    return list(item) if isinstance(item, Iterable) and not single else [item]
