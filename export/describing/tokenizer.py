"""A checkpoint's tokenizer and its settings, as transformers 5 loads them."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers, processors

from onnxruntime_ep_amx.export.describing import tokenizer_classes as classes
from onnxruntime_ep_amx.export.describing.saved import Notes, Saved, Settings
from onnxruntime_ep_amx.export.describing.tokenizer_classes import TokenizerClass, Vocabulary
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import TOKENIZER_FILE, read_json
from onnxruntime_ep_amx.stored.manifest import Side

_TOKEN_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class SavedTokenizer:
    folder: Path
    tokenizer: Tokenizer
    max_length: int | None
    truncation_side: Side
    token_types: bool
    split_special_tokens: bool
    chat_template: str | None
    named_tokens: dict[str, str]  # Such as bos_token, which chat templates use.


def read_tokenizer(
    saved: Saved, arguments: dict[str, Any], lowercase: bool, notes: Notes
) -> SavedTokenizer | None:
    """`arguments` and `lowercase` are what sentence-transformers adds when it loads one."""
    if (source := saved.holder(TOKENIZER_FILE, "vocab.txt", "vocab.json")) is None:
        return None
    folder = source.folder
    stored = Settings.read(folder / TOKENIZER_FILE)
    settings = _settings(folder, arguments)
    name = _class_name(settings, saved, stored)
    kind = classes.CLASSES.get(name)
    if kind is None and not stored.values:
        return None
    if (kind is None and name != classes.AS_STORED) or settings.values.get("auto_map"):
        notes.guesses.append(f"{TOKENIZER_FILE} does all that the tokenizer's own class does.")
    if settings.get("fix_mistral_regex", bool) and "{Lu}" not in str(
        stored.get("pre_tokenizer", Any)
    ):
        raise settings.refusal("fix_mistral_regex")

    named = _named_tokens(settings, kind)
    try:
        tokenizer = _build(folder, stored, settings, kind, named)
    except AmxError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise AmxError(f"Cannot read the tokenizer in {folder}: {error}") from error
    if lowercase:
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    inputs = settings.get("model_input_names", list[str])
    length = settings.get("model_max_length", int | float) or settings.get("max_len", int)
    stored_side = stored.part("truncation").get("direction", str, "Right").lower()
    return SavedTokenizer(
        folder,
        tokenizer,
        max_length=length and int(min(length, 2**63)),
        truncation_side=settings.get("truncation_side", Side, stored_side),
        token_types="token_type_ids" in inputs if inputs else bool(kind and kind.gives_types),
        split_special_tokens=settings.get("split_special_tokens", bool, False),
        chat_template=_chat_template(folder, settings),
        named_tokens={key: token.content for key, token in named.items()},
    )


def _settings(folder: Path, arguments: dict[str, Any]) -> Settings:
    config = Settings.read(folder / "tokenizer_config.json")
    values = dict(config.values)
    if "added_tokens_decoder" not in values:  # Which replaced this file.
        values |= Settings.read(folder / "special_tokens_map.json").values
    return Settings(config.where, values | arguments)


def _class_name(settings: Settings, saved: Saved, stored: Settings) -> str:
    model_type = str(saved.config.get("model_type"))
    if model_type in classes.FORCED_BY_MODEL_TYPE:
        return classes.FORCED_BY_MODEL_TYPE[model_type]
    named = str(settings.get("tokenizer_class", str) or saved.config.get("tokenizer_class") or "")
    name = named.removesuffix("Fast").removesuffix("Tokenizer")
    steps = [stored.values.get(key) for key in ("pre_tokenizer", "decoder")]
    if name == "TokenizersBackend" or (name == "Llama" and "ByteLevel" in str(steps)):
        return classes.AS_STORED
    return name or classes.BY_MODEL_TYPE.get(model_type, classes.AS_STORED)


def _token(stored: Any, **forced: bool) -> AddedToken:
    flags: dict[str, Any] = stored if isinstance(stored, dict) else {"content": str(stored)}
    flags = {key: flags[key] for key in _TOKEN_FLAGS if key in flags} | forced
    return AddedToken(**flags)


def _named_tokens(settings: Settings, kind: TokenizerClass | None) -> dict[str, AddedToken]:
    named: dict[str, Any] = {
        f"{name}_token": t for name, t in (kind.tokens if kind else {}).items()
    }
    for key, value in settings.values.items():
        if key.endswith("_token") and isinstance(value, str | dict | None):
            named[key] = value
    if isinstance(extra := settings.values.get("extra_special_tokens"), dict):
        named |= extra
    return {key: _token(value, special=True) for key, value in named.items() if value}


def _build(
    folder: Path,
    stored: Settings,
    settings: Settings,
    kind: TokenizerClass | None,
    named: dict[str, AddedToken],
) -> Tokenizer:
    contents = {key.removesuffix("_token"): token.content for key, token in named.items()}
    if kind is None:
        tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
    else:
        tokenizer = kind.build(_vocabulary(folder, stored), settings, contents.get("unk", ""))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.add_tokens(_added_tokens(folder, stored, settings, named, tokenizer))

    if kind and kind.frame:
        first, last = (contents[name] for name in kind.frame)
        second = f"$B:1 {last}:1" if kind.typed_pairs else f"{last} $B {last}"
        _set_frame(tokenizer, [first], [last], second.split())
    elif kind and (frame := stored.values.get("post_processor")):
        shell = json.loads(Tokenizer(models.BPE()).to_str()) | {"post_processor": frame}
        tokenizer.post_processor = Tokenizer.from_str(json.dumps(shell)).post_processor
    elif not stored.values:  # Beside a tokenizer.json, these two settings count for nothing.
        before, after = (
            [contents[name]] if settings.get(f"add_{name}_token", bool) and name in contents else []
            for name in ("bos", "eos")
        )
        _set_frame(tokenizer, before, after, [f"{each}:1" for each in (*before, "$B", *after)])
    return tokenizer


def _set_frame(
    tokenizer: Tokenizer, before: list[str], after: list[str], second: list[str]
) -> None:
    single = [*before, "$A", *after]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single,
        pair=single + second,
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in (*before, *after)],
    )


def _vocabulary(folder: Path, stored: Settings) -> Vocabulary:
    if not stored.values:
        if (folder / "vocab.txt").is_file():
            return Vocabulary(models.WordPiece.read_file(str(folder / "vocab.txt")), [], None)
        files = (str(folder / name) for name in ("vocab.json", "merges.txt"))
        return Vocabulary(*models.BPE.read_file(*files), None)
    model, normalizer = stored.part("model").values, stored.part("normalizer")
    merges = (
        pair.split(" ") if isinstance(pair, str) else pair for pair in model.get("merges", [])
    )
    steps = normalizer.get("normalizers", list, [normalizer.values])
    charsmap = next(filter(None, (step.get("precompiled_charsmap") for step in steps)), None)
    return Vocabulary(
        model["vocab"], [(a, b) for a, b in merges], charsmap and base64.b64decode(charsmap)
    )


def _added_tokens(
    folder: Path,
    stored: Settings,
    settings: Settings,
    named: dict[str, AddedToken],
    tokenizer: Tokenizer,
) -> list[AddedToken]:
    """In the order that gives them their ids."""
    lists = (settings.values.get(f"{which}_special_tokens") for which in ("extra", "additional"))
    extra = next((each for each in lists if each and isinstance(each, list)), [])
    special = [*named.values(), *(_token(each, special=True) for each in extra)]

    by_id: dict[int, AddedToken] = {}
    if (listed := settings.get("added_tokens_decoder", dict)) is not None:
        by_id = {int(id): _token(token) for id, token in listed.items()}
    else:
        spellings = {token.content for token in special}
        if (file := folder / "added_tokens.json").is_file():
            by_id = {id: _token(t, special=t in spellings) for t, id in read_json(file).items()}
        by_id |= {token["id"]: _token(token) for token in stored.get("added_tokens", list, [])}

    tokens = [by_id[id] for id in sorted(by_id)]
    for token in tokens:
        if any(token.content == each.content for each in named.values()):
            token.special = True
    known = {each.content for each in (*tokens, *tokenizer.get_added_tokens_decoder().values())}
    return tokens + [token for token in special if token.content not in known]


def _chat_template(folder: Path, settings: Settings) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8")
    stored = settings.get("chat_template", str | dict[str, str] | list[dict[str, str]])
    if isinstance(stored, list):
        stored = {each.get("name"): each.get("template") for each in stored}
    template: str | None = stored.get("default") if isinstance(stored, dict) else stored
    return template
