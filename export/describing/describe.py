"""A saved model's task, head, prompt and lengths."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from onnxruntime_ep_amx._native import MAX_RUN_TOKENS
from onnxruntime_ep_amx.export.describing.chain import Pooling, Readout, read_readout, unsupported
from onnxruntime_ep_amx.export.describing.generation import with_generation
from onnxruntime_ep_amx.export.describing.labels import (
    head_labels,
    label_token_ids,
    logit_score_ids,
)
from onnxruntime_ep_amx.export.describing.saved import Choices, Notes, Saved, Settings
from onnxruntime_ep_amx.export.describing.sentence_transformers import (
    Declared,
    note_unlisted,
    read_declared,
)
from onnxruntime_ep_amx.export.describing.tokenizer import SavedTokenizer, read_tokenizer
from onnxruntime_ep_amx.export.heads import Head
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import CONFIG_FILE, TOKENIZER_FILE, copy_tokenizer
from onnxruntime_ep_amx.stored.manifest import (
    QWEN3_EMBEDDING_TEMPLATE,
    QWEN3_RERANKER_INSTRUCTION,
    Manifest,
    ScoreFunction,
    pipeline_score_function,
)
from onnxruntime_ep_amx.text.templates import (
    QWEN3_RERANKER_LABELS,
    QWEN3_RERANKER_TEMPLATE,
    instruction_template,
    published_task,
    template_hints,
)
from onnxruntime_ep_amx.text.tokenizing import Frame


@dataclass(frozen=True)
class Described:
    description: Manifest
    head: Head
    config: dict[str, Any]  # The checkpoint's, with the head that the graph has.
    tokenizer: SavedTokenizer | None
    notes: Notes
    declared_task: str  # What the task is where none is chosen.

    def write_tokenizer(self, folder: Path) -> None:
        if self.tokenizer:
            copy_tokenizer(self.tokenizer.folder, folder)
            built = self.tokenizer.tokenizer.to_str(pretty=True)
            (folder / TOKENIZER_FILE).write_text(built, encoding="utf-8")


def describe(saved: Saved, choices: Choices) -> Described:
    return _Reader(saved, choices).read()


class _Reader:
    def __init__(self, saved: Saved, choices: Choices) -> None:
        self.saved, self.choices, self.notes = saved, choices, Notes()
        self.config = Settings(f"the {CONFIG_FILE} of {saved.name}", saved.config)
        # Whatever does not come from the checkpoint is recorded here, as it is decided.
        given = ("labels", "problem_type", "template", "truncation_side", "head_bias")
        self.overrides = {key: value for key in given if (value := getattr(choices, key))}

        declared = read_declared(saved)
        self.declared_task = self._default_task(declared)
        self.task: str = choices.task or self.declared_task
        self.declared = declared if declared and self._applies(declared) else None
        arguments, lowercase = {}, False
        if self.declared:
            self.declared.check()
            arguments, lowercase = self.declared.tokenizer_arguments, self.declared.lowercases
            if not self.declared.listed:
                note_unlisted(self.declared, self.notes)
        self.tokenizer = read_tokenizer(saved, arguments, lowercase, self.notes)

    def read(self) -> Described:
        head = {"embed": self._embedder, "generate": self._generator}.get(self.task, self._scorer)()
        description = Manifest(
            task=self.task, causal=self.saved.causal, whole_vocabulary=head.whole_vocabulary
        )
        for add in (self._with_scores, self._with_layout, self._with_length):
            description = add(description, head)
        if self.task == "generate":
            description = with_generation(
                description, self.saved, self.config, self.tokenizer, self.notes, self.overrides
            )
        self._warn(description)
        description = replace(description, overrides=self.overrides)
        config = self._config(head)
        return Described(description, head, config, self.tokenizer, self.notes, self.declared_task)

    def _default_task(self, declared: Declared | None) -> str:
        saved, choices = self.saved, self.choices
        if saved.tags:
            return "tag"
        task: str | None = None
        if declared and not declared.embeds:
            task = "rerank" if saved.logits in (None, 1) else "classify"
        elif declared and saved.logits is None:
            task = "embed"
        # Either published model is also a popular base for classifiers, which keep its name.
        named = self._named_task()
        guessed = task is None and (saved.logits is None or (saved.logits, named) == (1, "rerank"))
        task = named if guessed else task
        if task is None and self._is_language_model():
            return "generate"
        if task is None and self._is_cross_encoder():
            return "rerank"
        # Labels make a classifier of any causal model, but for a reranker's, which judge a pair.
        one_text = task == "embed" or "{text}" in (choices.template or "")
        if task is None or (choices.labels and one_text):
            return "classify"
        if guessed and not choices.task:
            self.notes.guesses.append(f"the task is {task}, by the model's name. --task sets it.")
        return task

    def _is_language_model(self) -> bool:
        """Whether it was saved as one, and nothing hints that a classifier is meant."""
        saved = self.saved
        hints = self._classifier_choices() or saved.holder("value_head.safetensors")
        declares = "ForCausalLM" in str(saved.config.get("architectures"))
        return declares and saved.causal and saved.logits is None and not hints

    def _is_cross_encoder(self) -> bool:
        """One logit is a relevance, unless something says that it means more."""
        choices = self.choices
        hints = choices.label_names or choices.problem_type or self.saved.config.get("problem_type")
        takes_pairs = choices.template is None or "{query}" in choices.template
        return self.saved.logits == 1 and takes_pairs and not hints

    def _classifier_choices(self) -> list[str]:
        names = ("labels", "label_names", "problem_type", "template")
        return [name for name in names if getattr(self.choices, name)]

    def _named_task(self) -> str | None:
        return published_task(self.saved.config, [source.name for source in self.saved.sources])

    def _applies(self, declared: Declared) -> bool:
        """A model that was given another head may still lie among the old one's modules."""
        if self.task == "generate":
            return False
        if declared.embeds or self.task == "embed":
            return declared.embeds and self.task == "embed"
        return not self.choices.labels and bool(declared.modules) == (self.saved.logits is None)

    def _embedder(self) -> Head:
        choices, declared = self.choices, self.declared
        if choices.labels or choices.label_names or choices.problem_type:
            raise AmxError("An embedder has no labels, and no problem type")
        if self.saved.pooled:
            for module in declared.modules if declared else []:
                # The graph's own pooling cannot know where the prompt ends.
                module.settings().get("include_prompt", Literal[True])
            return Head(self.task, readout=Readout((), self.saved.hidden))
        if declared:
            readout = read_readout(declared.modules, self.saved.hidden)
        else:
            pooling: Pooling = "lasttoken" if self.saved.causal else "mean"
            readout = Readout((pooling,), self.saved.hidden)
            self.notes.guesses.append(f"{pooling} pooling, as no modules.json declares any.")
        if not (declared and declared.listed):
            self.overrides["pooling"] = list(readout.pooling)
        return Head(self.task, readout=readout)

    def _generator(self) -> Head:
        if not self.saved.causal or self.saved.logits is not None:
            what = "has a classification head" if self.saved.causal else "is not causal"
            raise AmxError(f"Only a causal language model generates, and {self.saved.name} {what}")
        if given := self._classifier_choices():
            raise AmxError(
                f"A model that generates is exported without {given[0]}: Classifier and "
                "`ort-amx classify` take a template and labels for it when they run"
            )
        return Head(self.task, whole_vocabulary=True)

    def _scorer(self) -> Head:
        saved, choices = self.saved, self.choices
        modules = self.declared.modules if self.declared else []
        if saved.logits is not None:
            if choices.labels:
                raise AmxError(
                    "Labels are for a causal model, and this checkpoint has a head of its own: "
                    "--label-names renames its labels"
                )
            names = head_labels(saved, choices, saved.logits, self.notes)
            if self.task == "tag" and choices.label_names:  # They decide how words are grouped.
                self.overrides["label_names"] = list(names)
            head = Head(self.task, names, pad_id=self.config.get("pad_token_id", int))
        elif modules and modules[0].kind != "LogitScore":
            readout = read_readout(modules, saved.hidden, output="scores")
            unnamed = replace(saved, config={})  # The config knows nothing of this head.
            names = head_labels(unnamed, choices, readout.width, self.notes)
            head = Head(self.task, names, readout=readout)
        else:
            head = self._token_head()
        if self.task == "rerank" and len(head.names) > 2:
            raise AmxError(f"A reranker has one logit or two labels, not {len(head.names)}")
        return head

    def _token_head(self) -> Head:
        choices, declared = self.choices, self.declared
        if not choices.labels and self.saved.holder("value_head.safetensors"):
            raise AmxError(
                f"{self.saved.name} has a value_head.safetensors, which transformers does not "
                "load. To export this reward model, save it as a sequence classifier of one label, "
                "with v_head.summary's weight and bias as score's, and give --head-bias"
            )
        if self.task == "classify" and not choices.labels and not declared:
            raise AmxError(
                "This checkpoint has no classification head: spell each label "
                "(--label NAME=TEXT, with --template), or another --task"
            )
        if choices.label_names:
            raise AmxError("This checkpoint has no head whose labels --label-names could name")
        tokenizer = self._needed_tokenizer().tokenizer
        if declared:
            if len(declared.modules) > 1:
                raise unsupported(declared.modules[1])
            ids = logit_score_ids(declared.modules[0])
            tokens = {name: tokenizer.decode([id], False) for name, id in ids.items()}
            token_ids = tuple(ids.values())
        else:
            tokens = dict(choices.labels or QWEN3_RERANKER_LABELS)
            token_ids = label_token_ids(tokens, tokenizer)
            if not choices.labels:
                self.notes.guesses.append("the model answers no or yes. --label sets other tokens.")
        if not (declared and declared.listed):
            self.overrides["labels"] = tokens
        if not token_ids and choices.problem_type not in (None, "single_label_classification"):
            raise AmxError(
                f"{choices.problem_type} needs each label to be one token: longer labels have a "
                "probability, and no logit of their own"
            )
        return Head(
            self.task, tuple(tokens), tokens, token_ids=token_ids, whole_vocabulary=not token_ids
        )

    def _needed_tokenizer(self) -> SavedTokenizer:
        if self.tokenizer is None:
            raise AmxError(
                f"Labels and templates need the tokenizer, and {self.saved.name} has no "
                f"{TOKENIZER_FILE}: save it there with the tokenizer's save_pretrained"
            )
        return self.tokenizer

    def _with_scores(self, description: Manifest, head: Head) -> Manifest:
        if readout := head.readout:
            description = replace(
                description,
                pooling=list(readout.pooling),
                include_prompt=readout.include_prompt,
                modules=[type(step).__name__ for step in readout.steps],
            )
            if self.task == "embed":
                return replace(description, embedding_output=readout.output)
        chosen, one_score = self.choices.problem_type, len(head.names) == 1
        function = pipeline_score_function(self._problem_type(head), len(head.names))
        relevance: ScoreFunction = "identity" if chosen == "regression" else "sigmoid"
        if self.declared and not chosen:
            activation = self.declared.activation(self.config)
            if one_score or head.tokens:
                relevance = activation or "sigmoid"
            if one_score:
                function = relevance
            elif not head.tokens:
                # Identity is what a CrossEncoder saves for several labels, to be given a softmax.
                function = "softmax" if activation in (None, "identity") else activation
        return replace(
            description,
            labels=head.tokens,
            score_function=function,
            relevance_function=relevance,
        )

    def _problem_type(self, head: Head) -> str | None:
        declared = None if head.tokens else self.config.get("problem_type", str)
        return self.choices.problem_type or declared

    def _with_layout(self, description: Manifest, head: Head) -> Manifest:
        declared, tokenizer = self.declared, self.tokenizer
        if declared:
            description = replace(description, **declared.layout())
        template = self.choices.template
        if template is None:
            template = self._default_template(description, head)
        else:
            self._needed_tokenizer()
            self.notes.warnings += template_hints(template)
            if not description.include_prompt:
                raise AmxError(
                    "This model's pooling leaves its prompt out (include_prompt is false), so it "
                    "takes no template: give the prompt as an instruction when you embed"
                )
        instruction = None
        if template is not None:
            self.overrides["template"] = template
            if self.task == "rerank" and "{instruction}" in template:
                instruction = self.overrides["default_instruction"] = QWEN3_RERANKER_INSTRUCTION
        description = replace(description, template=template, default_instruction=instruction)
        if tokenizer is None:
            return description

        variables: dict[str, Any] = dict(tokenizer.named_tokens)
        if declared:
            variables |= declared.chat_variables
        elif (head.tokens or head.whole_vocabulary) and template is None:  # The answer follows.
            variables["add_generation_prompt"] = True
        return replace(
            description,
            chat_template=tokenizer.chat_template,
            chat_variables=variables if tokenizer.chat_template else {},
            token_types=tokenizer.token_types,
            split_special_tokens=tokenizer.split_special_tokens,
        )

    def _default_template(self, description: Manifest, head: Head) -> str | None:
        if self.task == "embed":
            return self._instruction_template(description)
        if self.task != "rerank" or (self.declared and self.declared.listed):
            return None
        if head.tokens:
            is_qwen3 = self.saved.config.get("model_type") == "qwen3"
            if not is_qwen3 or list(head.tokens.values()) != ["no", "yes"]:
                raise AmxError("This reranker needs a template with {query} and {document}")
        elif self._named_task() != "rerank":
            return None
        reason = "answers" if head.tokens else "name"
        self.notes.guesses.append(
            f"the template of Qwen3-Reranker, by the model's {reason}. --template sets another."
        )
        return QWEN3_RERANKER_TEMPLATE

    def _instruction_template(self, description: Manifest) -> str | None:
        """Without one, an embedder takes an instruction as a plain prompt."""
        pools_last = description.pooling in ([], ["lasttoken"]) and description.include_prompt
        if not (self.saved.causal and pools_last) or description.message_format:
            return None
        if (own := instruction_template(description.prompts)) or self._named_task() != "embed":
            return own
        self.notes.guesses.append(
            "an instruction takes Qwen3-Embedding's wording, by the model's name. --template sets "
            "another."
        )
        return QWEN3_EMBEDDING_TEMPLATE

    def _with_length(self, description: Manifest, head: Head) -> Manifest:
        tokenizer, chosen = self.tokenizer, self.choices.max_tokens
        limit = min(self.saved.token_limit, MAX_RUN_TOKENS)
        # transformers' generate heeds no tokenizer's length either.
        stated = tokenizer.max_length if tokenizer and self.task != "generate" else None
        max_tokens = min(chosen or stated or limit, limit)
        if chosen and chosen > limit:
            self.notes.warnings.append(f"texts are cut at {limit} tokens, the model's own limit.")
        if chosen:
            self.overrides["max_tokens"] = max_tokens
        side = self.choices.truncation_side or (tokenizer.truncation_side if tokenizer else "right")
        return replace(description, max_tokens=max_tokens, token_limit=limit, truncation_side=side)

    def _warn(self, description: Manifest) -> None:
        warnings = self.notes.warnings
        if self.tokenizer is None:
            warnings.append(
                f"{self.saved.name} has no {TOKENIZER_FILE}, so the export takes only token ids. "
                "The tokenizer's save_pretrained writes one."
            )
            return
        if description.message_format or self.choices.template:
            return
        if self.task == "rerank" and description.causal and description.template is None:
            warnings.append(
                "this decoder gets a query and a document as a bare pair. Most were trained on a "
                "prompt around them: if this one was, give it with --template."
            )
        if "lasttoken" in description.pooling and not Frame(self.tokenizer.tokenizer, 1).closing:
            warnings.append(
                "the last token is pooled, and the tokenizer appends no closing token. If the "
                "model was trained with one, add it with --template, as in '{text}<|endoftext|>'."
            )

    def _config(self, head: Head) -> dict[str, Any]:
        config = dict(self.saved.config)
        if head.names:
            config.pop("num_labels", None)
            config.pop("problem_type", None)
            config["id2label"] = dict(enumerate(head.names))
            config["label2id"] = {name: index for index, name in enumerate(head.names)}
            if problem_type := self._problem_type(head):
                config["problem_type"] = problem_type
        return config
