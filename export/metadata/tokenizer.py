"""A checkpoint's tokenizer and its settings.

tokenizer.json is the tokenizer that the authors had in memory when they saved, so it is taken as it
is. transformers 5 keeps only the vocabulary of most, and builds the rest from the named class.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers, processors

from onnxruntime_ep_amx.export.metadata.source_model import Notices, Settings, SourceModel
from onnxruntime_ep_amx.export.metadata.vocabularies import RECIPES, VOCABULARY_FILES, Recipe
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import TOKENIZER_FILE, read_json
from onnxruntime_ep_amx.stored.manifest import Side
from onnxruntime_ep_amx.text.tokenizing import Frame, load_tokenizer

_TOKEN_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
# The classes that give a model no token types, whatever the file says, and their model types.
_UNTYPED = {
    *("camembert", "distilbert", "gemma", "gemma3_text", "gpt2", "llama", "mistral", "modernbert"),
    *("mpnet", "qwen2", "qwen3", "roberta", "xlm-roberta", "xlmroberta", "tokenizersbackend"),
}


@dataclass(frozen=True)
class SavedTokenizer:
    folder: Path
    tokenizer: Tokenizer
    max_length: int | None
    truncation_side: Side
    pads_left: bool
    token_types: bool
    split_special_tokens: bool
    chat_template: str | None
    named_tokens: dict[str, str]  # Such as bos_token, which chat templates use.


def read_tokenizer(
    model: SourceModel, arguments: dict[str, Any], lowercase: bool, notices: Notices
) -> SavedTokenizer | None:
    """`arguments` and `lowercase` are what sentence-transformers adds when it loads one."""
    if (source := model.holder(TOKENIZER_FILE, *VOCABULARY_FILES)) is None:
        return None
    folder = source.folder
    if model.is_static:
        return _for_a_table(folder, model.config["vocab_size"])
    settings = _settings(folder, arguments)
    kind, recipe = _kind(settings, model), None
    if not (folder / TOKENIZER_FILE).is_file() and (recipe := RECIPES.get(kind)) is None:
        return None
    # gte-Qwen2's own class adds the closing token, which its tokenizer.json lacks.
    is_gtes = "tokenization_qwen.Qwen2TokenizerFast" in str(settings.values.get("auto_map"))
    framing = RECIPES["qwen2"] if is_gtes and settings.get("add_eos_token", bool) else recipe
    if settings.values.get("auto_map") and not is_gtes:
        notices.guesses.append(f"{TOKENIZER_FILE} does all that the tokenizer's own class does.")

    named = _named_tokens(settings, framing)
    spellings = {key: token.content for key, token in named.items()}
    try:
        if recipe:
            tokenizer = recipe.build(folder, settings, spellings)
        else:
            tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        tokenizer.add_tokens(_missing_tokens(folder, settings, named, tokenizer))
        if framing:
            framing.add_frame(tokenizer, settings, spellings)
        stored_side = (tokenizer.truncation or {}).get("direction", "right")
        tokenizer.no_padding()
        tokenizer.no_truncation()
        _check_agreement(tokenizer, settings, spellings, notices)
    except AmxError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        where = folder if recipe else folder / TOKENIZER_FILE
        raise AmxError(f"Cannot read the tokenizer in {where}: {error}") from error
    if lowercase:
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    inputs = settings.get("model_input_names", list[str])
    length = settings.get("model_max_length", int | float) or settings.get("max_len", int)
    return SavedTokenizer(
        folder,
        tokenizer,
        max_length=length and int(min(length, 2**63)),
        truncation_side=settings.get("truncation_side", Side, stored_side),
        pads_left=settings.values.get("padding_side") == "left",
        token_types="token_type_ids" in inputs if inputs else kind not in _UNTYPED,
        split_special_tokens=settings.get("split_special_tokens", bool, False),
        chat_template=_chat_template(folder, settings),
        named_tokens=spellings,
    )


def _for_a_table(folder: Path, rows: int) -> SavedTokenizer:
    """A static model reads tokenizer.json alone, and puts no tokens around a text."""
    tokenizer = load_tokenizer(file := folder / TOKENIZER_FILE)
    if (size := tokenizer.get_vocab_size()) > rows:
        raise AmxError(f"{file} has {size:,} tokens, and the model has vectors for only {rows:,}")
    tokenizer.post_processor = processors.TemplateProcessing(single="$A")
    cut = Settings(str(file), read_json(file)).part("truncation")
    return SavedTokenizer(
        folder,
        tokenizer,
        max_length=cut.get("max_length", int),
        truncation_side=cut.get("direction", str, "right").lower(),
        pads_left=False,
        token_types=False,
        split_special_tokens=False,
        chat_template=None,
        named_tokens={},
    )


def _settings(folder: Path, arguments: dict[str, Any]) -> Settings:
    config = Settings.read(folder / "tokenizer_config.json")
    values = dict(config.values)
    if "added_tokens_decoder" not in values:  # Which replaced this file.
        values |= Settings.read(folder / "special_tokens_map.json").values
    return Settings(config.where, values | arguments)


def _kind(settings: Settings, model: SourceModel) -> str:
    """The tokenizer's class, as `bert` for BertTokenizerFast, or else the model's type."""
    named = str(settings.get("tokenizer_class", str) or model.config.get("tokenizer_class") or "")
    stem = named.removesuffix("Fast").removesuffix("Tokenizer").lower()
    if stem == "pretrained" and "backend" in settings.values:  # Saved by transformers 5.
        return "tokenizersbackend"
    return stem or str(model.config.get("model_type"))


def _token(stored: Any, **forced: bool) -> AddedToken:
    flags: dict[str, Any] = stored if isinstance(stored, dict) else {"content": str(stored)}
    flags = {key: flags[key] for key in _TOKEN_FLAGS if key in flags} | forced
    return AddedToken(**flags)


def _named_tokens(settings: Settings, recipe: Recipe | None) -> dict[str, AddedToken]:
    named: dict[str, Any] = dict(recipe.tokens) if recipe else {}
    for key, value in settings.values.items():
        if key.endswith("_token") and isinstance(value, str | dict | None):
            named[key] = value
    if isinstance(extra := settings.values.get("extra_special_tokens"), dict):
        named |= extra
    return {key: _token(value, special=True) for key, value in named.items() if value}


def _missing_tokens(
    folder: Path, settings: Settings, named: dict[str, AddedToken], tokenizer: Tokenizer
) -> list[AddedToken]:
    """Those that only the other files add or call special, in the order that gives them their ids.

    A token that has no id in any file has no embedding either, and is left out.
    """
    lists = (settings.values.get(f"{which}_special_tokens") for which in ("extra", "additional"))
    extra = next((each for each in lists if each and isinstance(each, list)), [])
    special = [*named.values(), *(_token(each, special=True) for each in extra)]

    by_id: dict[int, AddedToken] = {}
    if (listed := settings.get("added_tokens_decoder", dict)) is not None:
        by_id = {int(id): _token(token) for id, token in listed.items()}
    elif (file := folder / "added_tokens.json").is_file():
        spellings = {token.content for token in special}
        by_id = {id: _token(t, special=t in spellings) for t, id in read_json(file).items()}
    numbered = [by_id[id] for id in sorted(by_id)]
    are_special = {token.content for token in (*special, *numbered) if token.special}

    stored = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    in_vocabulary = (token for token in special if tokenizer.token_to_id(token.content) is not None)
    missing: dict[str, AddedToken] = {}
    for declared in (*numbered, *in_vocabulary):
        token = stored.get(declared.content, declared)
        becomes_special = token.content in are_special and not token.special
        if token is declared or becomes_special:
            token.special = token.content in are_special
            missing.setdefault(token.content, token)
    return list(missing.values())


def _check_agreement(
    tokenizer: Tokenizer, settings: Settings, spellings: dict[str, str], notices: Notices
) -> None:
    """Saving writes a setting to both files, so where they disagree one was edited by hand."""
    normalizer, splitter, frame = tokenizer.normalizer, tokenizer.pre_tokenizer, Frame(tokenizer, 1)
    if settings.get("fix_mistral_regex", bool) and "{Lu}" not in tokenizer.to_str():
        raise settings.refusal("fix_mistral_regex")
    does = {}
    if isinstance(normalizer, normalizers.BertNormalizer):
        does["do_lower_case"] = normalizer.lowercase
    if isinstance(splitter, pre_tokenizers.ByteLevel):
        does["add_prefix_space"] = splitter.add_prefix_space
    for name, ids in (("bos_token", frame.opening), ("eos_token", frame.closing)):
        if name in spellings and settings.values.get(f"add_{name}"):
            does[f"add_{name}"] = tokenizer.token_to_id(spellings[name]) in ids
    for key, value in does.items():
        if settings.get(key, bool, value) != value:
            notices.warnings.append(
                f"the tokenizer's settings say {key} = {not value}, and {TOKENIZER_FILE} does the "
                "opposite. The file counts: if the setting is meant, put it into the file."
            )


def _chat_template(folder: Path, settings: Settings) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8")
    stored = settings.get("chat_template", str | dict[str, str] | list[dict[str, str]])
    if isinstance(stored, list):
        stored = {each.get("name"): each.get("template") for each in stored}
    template: str | None = stored.get("default") if isinstance(stored, dict) else stored
    return template
