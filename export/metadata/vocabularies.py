"""A tokenizer for a checkpoint that has a vocabulary, and no tokenizer.json to say the rest."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from onnxruntime_ep_amx.export.metadata.source_model import Settings

VOCABULARY_FILES = ("vocab.txt", "vocab.json")

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

Tokens = Mapping[str, str]  # Spellings, by names such as cls_token.
Frame = tuple[str, str]  # TemplateProcessing's pieces for one text, and what a pair adds.


@dataclass(frozen=True)
class Recipe:
    build: Callable[[Path, Settings, Tokens], Tokenizer]
    frame: Callable[[Settings, Tokens], Frame]
    tokens: Tokens  # The special tokens that the config need not name.

    def add_frame(self, tokenizer: Tokenizer, settings: Settings, tokens: Tokens) -> None:
        single, second = self.frame(settings, tokens)
        ids = {token: tokenizer.token_to_id(token) for token in single.split() if token != "$A"}
        tokenizer.post_processor = processors.TemplateProcessing(
            single=single, pair=f"{single} {second}", special_tokens=list(ids.items())
        )


def _wordpiece(folder: Path, settings: Settings, tokens: Tokens) -> Tokenizer:
    model = models.WordPiece.from_file(str(folder / "vocab.txt"), unk_token=tokens["unk_token"])
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", bool, True),
        strip_accents=settings.get("strip_accents", bool),
        lowercase=settings.get("do_lower_case", bool, True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _byte_level(folder: Path, settings: Settings, tokens: Tokens) -> Tokenizer:
    model = models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    tokenizer = Tokenizer(model)
    prefixed = settings.get("add_prefix_space", bool, False)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(prefixed)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _qwen(folder: Path, settings: Settings, tokens: Tokens) -> Tokenizer:
    tokenizer = _byte_level(folder, settings, tokens)
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
    prefixed = settings.get("add_prefix_space", bool, False)
    as_bytes = pre_tokenizers.ByteLevel(prefixed, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return tokenizer


def _bert_frame(settings: Settings, tokens: Tokens) -> Frame:
    return "{cls_token} $A {sep_token}".format_map(tokens), "$B:1 {sep_token}:1".format_map(tokens)


def _roberta_frame(settings: Settings, tokens: Tokens) -> Frame:
    single, _ = _bert_frame(settings, tokens)
    return single, "{sep_token} $B {sep_token}".format_map(tokens)


def _decoder_frame(settings: Settings, tokens: Tokens) -> Frame:
    before, after = (
        [tokens[name]] if settings.get(f"add_{name}", bool) and name in tokens else []
        for name in ("bos_token", "eos_token")
    )
    second = (f"{piece}:1" for piece in (*before, "$B", *after))
    return " ".join([*before, "$A", *after]), " ".join(second)


def _named(**spellings: str) -> Tokens:
    return {f"{name}_token": spelling for name, spelling in spellings.items()}


_BERT = _named(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA = _named(
    bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>"
)
_END = "<|endoftext|>"

# By the tokenizer's class, or by the model_type of a checkpoint that names none.
RECIPES = {
    **dict.fromkeys(
        ("bert", "distilbert", "electra", "nomic_bert"), Recipe(_wordpiece, _bert_frame, _BERT)
    ),
    "mpnet": Recipe(_wordpiece, _roberta_frame, {**_ROBERTA, "unk_token": "[UNK]"}),
    "roberta": Recipe(_byte_level, _roberta_frame, _ROBERTA),
    "gpt2": Recipe(_byte_level, _decoder_frame, _named(bos=_END, eos=_END, unk=_END)),
    **dict.fromkeys(
        ("qwen2", "qwen3"), Recipe(_qwen, _decoder_frame, _named(eos=_END, unk=_END, pad=_END))
    ),
}
