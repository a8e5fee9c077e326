"""How each tokenizer class of transformers 5 builds its tokenizer.

Such a class takes only the vocabulary from tokenizer.json, and the rest from its own code and from
tokenizer_config.json. Where the two disagree, the class is what the user's model has met.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from onnxruntime_ep_amx.export.describing.saved import Settings

_SPACE = "▁"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Vocabulary(NamedTuple):
    pieces: Any  # Each token's id, or for a unigram model a list of tokens with their scores.
    merges: list[tuple[str, str]]
    charsmap: bytes | None  # SentencePiece's normalization.


@dataclass(frozen=True)
class TokenizerClass:
    build: Callable[[Vocabulary, Settings, str], Tokenizer]  # The string is the unknown token.
    tokens: Mapping[str, str]  # The special tokens that the config need not name.
    # The names of the tokens that stand before and after a text. None keeps the stored ones.
    frame: tuple[str, str] | None = None
    # A pair has two token types and one separator, or else one type and two separators.
    typed_pairs: bool = False
    gives_types: bool = False


def _wordpiece(vocabulary: Vocabulary, settings: Settings, unknown: str) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(vocabulary.pieces, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", bool, True),
        strip_accents=settings.get("strip_accents", bool),
        lowercase=settings.get("do_lower_case", bool, True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _byte_level(vocabulary: Vocabulary, settings: Settings, unknown: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary.pieces, vocabulary.merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
        settings.get("add_prefix_space", bool, False)
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _qwen(vocabulary: Vocabulary, settings: Settings, unknown: str) -> Tokenizer:
    tokenizer = _byte_level(vocabulary, settings, unknown)
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
    prefixed = settings.get("add_prefix_space", bool, False)
    as_bytes = pre_tokenizers.ByteLevel(prefixed, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return tokenizer


def _byte_fallback(vocabulary: Vocabulary, unknown: str | None) -> Tokenizer:
    options: dict[str, Any] = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
    tokenizer = Tokenizer(models.BPE(vocabulary.pieces, vocabulary.merges, **options))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _llama(vocabulary: Vocabulary, settings: Settings, unknown: str) -> Tokenizer:
    tokenizer = _byte_fallback(vocabulary, None)
    scheme = "never"
    if settings.get("add_prefix_space", bool, True):
        scheme = "always" if settings.get("legacy", bool) else "first"
        tokenizer.decoder = decoders.Sequence([tokenizer.decoder, decoders.Strip(" ", left=1)])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    return tokenizer


def _gemma(vocabulary: Vocabulary, settings: Settings, unknown: str) -> Tokenizer:
    tokenizer = _byte_fallback(vocabulary, unknown)
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    return tokenizer


def _unigram(vocabulary: Vocabulary, unknown_id: int, before: list[Any], scheme: str) -> Tokenizer:
    pieces = [tuple(piece) for piece in vocabulary.pieces]
    tokenizer = Tokenizer(models.Unigram(pieces, unknown_id, byte_fallback=False))
    if vocabulary.charsmap:
        tokenizer.normalizer = normalizers.Precompiled(vocabulary.charsmap)
    spaces = pre_tokenizers.Metaspace(_SPACE, scheme)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*before, spaces])
    tokenizer.decoder = decoders.Metaspace(_SPACE, scheme)
    return tokenizer


def _index(vocabulary: Vocabulary, token: str, default: int) -> int:
    return next((id for id, (piece, _) in enumerate(vocabulary.pieces) if piece == token), default)


def _xlm_roberta(vocabulary: Vocabulary, settings: Settings, unknown: str) -> Tokenizer:
    scheme = "always" if settings.get("add_prefix_space", bool, True) else "never"
    unknown_id = _index(vocabulary, unknown, 0)
    return _unigram(vocabulary, unknown_id, [pre_tokenizers.WhitespaceSplit()], scheme)


def _deberta(vocabulary: Vocabulary, settings: Settings, unknown: str) -> Tokenizer:
    scheme = "always" if settings.get("add_prefix_space", bool, True) else "first"
    before = [pre_tokenizers.Punctuation()] if settings.get("split_by_punct", bool) else []
    unknown_id = _index(vocabulary, unknown, settings.get("unk_id", int, 1))
    tokenizer = _unigram(vocabulary, unknown_id, before, scheme)
    steps: list[Any] = [normalizers.Lowercase()] if settings.get("do_lower_case", bool) else []
    trim = normalizers.Strip(left=False, right=True)
    if vocabulary.charsmap:
        steps += [tokenizer.normalizer, trim, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        steps += [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), trim]
    tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


_BERT = {name: f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_LLAMA = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA = _LLAMA | {"sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
_DEBERTA = {"bos": "[CLS]", "eos": "[SEP]"} | _BERT
_GEMMA = {name: f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
_END = "<|endoftext|>"

CLASSES = {
    "Bert": TokenizerClass(_wordpiece, _BERT, ("cls", "sep"), typed_pairs=True, gives_types=True),
    "DistilBert": TokenizerClass(_wordpiece, _BERT, ("cls", "sep"), typed_pairs=True),
    "MPNet": TokenizerClass(_wordpiece, _ROBERTA | {"unk": "[UNK]"}, ("cls", "sep")),
    "Roberta": TokenizerClass(_byte_level, _ROBERTA, ("cls", "sep")),
    "XLMRoberta": TokenizerClass(_xlm_roberta, _ROBERTA, ("bos", "eos")),
    "Camembert": TokenizerClass(_xlm_roberta, _ROBERTA, ("bos", "eos")),
    "DebertaV2": TokenizerClass(_deberta, _DEBERTA, ("cls", "sep"), True, gives_types=True),
    "GPT2": TokenizerClass(_byte_level, dict.fromkeys(("bos", "eos", "unk"), _END)),
    "Qwen2": TokenizerClass(_qwen, dict.fromkeys(("eos", "unk", "pad"), _END)),
    "Llama": TokenizerClass(_llama, _LLAMA),
    "Gemma": TokenizerClass(_gemma, _GEMMA),
}
AS_STORED = "PreTrained"  # The class that takes tokenizer.json whole.

# The class of a checkpoint that names none.
BY_MODEL_TYPE = {
    "bert": "Bert",
    "camembert": "Camembert",
    "deberta-v2": "DebertaV2",
    "distilbert": "Bert",
    "gemma3_text": "Gemma",
    "mpnet": "MPNet",
    "nomic_bert": "Bert",
    "qwen3": "Qwen2",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
# The class that transformers takes whatever the checkpoint names.
FORCED_BY_MODEL_TYPE = {"mistral": AS_STORED, "modernbert": AS_STORED, "qwen2": "Qwen2"}
