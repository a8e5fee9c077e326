"""Classifier, Reranker, Embedder, TokenClassifier and Generator: a model, used on texts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.reply import FinishReason, Reply
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.on_demand import exported_folder
from onnxruntime_ep_amx.running.batching import TOKEN_BUDGET
from onnxruntime_ep_amx.running.entities import Entity
from onnxruntime_ep_amx.running.kv_cache import DEFAULT_MB
from onnxruntime_ep_amx.running.language_model import LanguageModel
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.running.tagger import Tagger, model_class
from onnxruntime_ep_amx.stored.folder import StrPath
from onnxruntime_ep_amx.text.chat import is_conversation
from onnxruntime_ep_amx.text.encoding import Encoded, Input, Text, special_tokens_warning
from onnxruntime_ep_amx.text.spellings import Labels

Batch = Mapping[str, NDArray[Any]]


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


class _Task:
    _TASK: ClassVar[str]

    def __init__(
        self,
        model: StrPath | None = None,
        *,
        threads: int | None = None,
        max_tokens: int | None = None,
        special_tokens: bool = False,
        kv_cache_mb: float = DEFAULT_MB,
        template: str | None = None,
        labels: Labels | None = None,
        folder: StrPath | None = None,
    ) -> None:
        """
        Args:
            model: An exported folder, or else a checkpoint's folder or hub name, which is exported
                into the cache on its first use.
            threads: Left out, the CPUs that this process may use.
            max_tokens: Where texts are cut. Left out, the export's.
            special_tokens: Lets texts that you have formatted yourself spell special tokens.
            kv_cache_mb: The most memory in which a causal model keeps the starts of texts for later
                calls. 0 turns that off.
            template: For a language model as a Classifier: a prompt that holds {text}.
            labels: The answers to that prompt: a list of names, or each name's spellings.
            folder: Another name for `model`.
        """
        given = [each for each in (model, folder) if each is not None]
        if len(given) != 1:
            raise TypeError(f"{type(self).__name__} takes one model")
        self._name = str(given[0])
        if self._TASK != "classify" and not (template is None and labels is None):
            raise TypeError(f"{type(self).__name__} takes no template and no labels")
        folder = exported_folder(given[0], self._TASK if labels is None else "generate")
        self._model = model_class(self._TASK)(
            folder,
            self._TASK,
            threads,
            max_tokens,
            special_tokens,
            kv_cache_mb,
            template=template,
            labels=labels,
        )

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
        self, inputs: Iterable[Input], instruction: str | None, prompt_name: str | None = None
    ) -> list[Encoded]:
        encoded = self._model.encode(inputs, instruction, prompt_name)
        if spelling := sum(row.spells_special for row in encoded):
            log.warning(special_tokens_warning(spelling, len(encoded)))
        return encoded

    def _run(
        self, inputs: Iterable[Input], instruction: str | None, prompt_name: str | None = None
    ) -> Floats:
        encoded = self._encode(inputs, instruction, prompt_name)
        if cut := sum(row.truncated for row in encoded):
            log.warning(f"{cut} of {len(encoded)} texts were truncated to {self.max_tokens} tokens")
        return self._model.run(encoded)

    def _extend(self, batch: Batch, scores: Floats) -> Batch:
        names = self._model.column_names(beside=list(batch))
        return {**batch, **dict(zip(names, self._model.columns(scores), strict=True))}


class Classifier(_Task):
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
        logits = self._run(([text] for text in _listed(batch[column])), instruction)
        return self._extend(batch, self._model.scores(logits))


class Reranker(_Task):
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
        return self._extend(batch, self._model.scores(self._run(pairs, instruction), raw=raw))


class Embedder(_Task):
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
        vectors = self.encode(
            batch[column], instruction, dimensions, prompt_name=prompt_name, normalize=normalize
        )
        return self._extend(batch, vectors)


class TokenClassifier(_Task):
    """Finds entities. A text longer than `max_tokens` is covered in overlapping windows."""

    _TASK = "tag"
    _model: Tagger

    def predict(self, texts: Iterable[str]) -> list[list[Entity]]:
        return self._model.entities(self._encode(([text] for text in _listed(texts)), None))

    def __call__(self, batch: Batch, column: str = "text") -> Batch:
        """For Ray Data's `map_batches`: adds `entities`."""
        found = ([asdict(entity) for entity in each] for each in self.predict(batch[column]))
        (name,) = self._model.column_names(beside=list(batch))
        return {**batch, name: np.fromiter(found, object)}


class Generator(_Task):
    """Continues a text, or answers a conversation. Both share `max_tokens` with the reply."""

    _TASK = "generate"
    _model: LanguageModel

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
        engine = Engine(self._model, prefill_tokens=TOKEN_BUDGET)
        reply = engine.add(encoded.ids, options)
        return reply, self._pieces(engine, reply, is_chat=not isinstance(prompt, str))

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
