"""A long text gets the ids that its tokenizer gives it whole, and little of it is ever read."""

import base64
import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, pre_tokenizers

from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.text.encoding import Encoder, LastQuery
from onnxruntime_ep_amx.text.long_texts import WINDOW

SIZE = WINDOW + 3001
WORDS = ["the ", "Weather ", "isn't ", "fine, ", "Zürich.\n", "1999 "]
ROLES = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
IN_THREES = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+|[^\s\p{L}\p{N}]+"), "isolated")
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
TOKENIZERS = {
    "word piece": ("sentence-transformers/all-MiniLM-L6-v2", None),
    "unigram": ("google-t5/t5-small", None),
    "digits in threes": ("FacebookAI/roberta-base", pre_tokenizers.Sequence([IN_THREES, BYTES])),
    "one word": ("FacebookAI/roberta-base", pre_tokenizers.ByteLevel(True, use_regex=False)),
}


def drawn(alphabet, count=SIZE):
    return "".join(random.Random(count).choices(alphabet, k=count))


TEXTS = {
    "words": drawn(WORDS, SIZE // 3),
    "chinese": drawn("的一是不了人我在有他这为之大来以个中上们"),
    "base64": base64.b64encode(random.Random(0).randbytes(SIZE)).decode()[:SIZE],
    "digits": drawn("0123456789"),
    "one letter": "a" * SIZE,
    "spaces": f"first{' ' * SIZE}middle last",
    "unknown": f"first {'ꙮ' * SIZE} last",
}


@pytest.fixture(scope="module", params=TOKENIZERS)
def tokenizers(request, tmp_path_factory):
    """The library's own, and an encoder of the same file."""
    name, pre_tokenizer = TOKENIZERS[request.param]
    reference = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    reference.no_padding()
    reference.no_truncation()
    reference.pre_tokenizer = pre_tokenizer or reference.pre_tokenizer
    file = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    reference.save(str(file))
    return reference, Encoder(file, Manifest(task="classify", max_tokens=512))


@pytest.fixture(scope="module")
def smol(smollm2):
    file = smollm2 / "tokenizer.json"
    description = Manifest(task="classify", max_tokens=512, chat_template=ROLES)
    return Tokenizer.from_file(str(file)), Encoder(file, description)


@pytest.fixture
def reads(smol, monkeypatch):
    """The texts of each call to the library."""
    calls, tokenizer = [], smol[1].tokenizer
    library = tokenizer._tokenizer

    class Noting:
        def __getattr__(self, name):
            def call(texts, **options):
                calls.append(texts)
                return getattr(library, name)(texts, **options)

            return call

    monkeypatch.setattr(tokenizer, "_tokenizer", Noting())
    return calls


@pytest.mark.parametrize("name", TEXTS)
def test_a_long_text_has_the_tokens_of_the_whole(tokenizers, name):
    (reference, encoder), text = tokenizers, TEXTS[name]
    whole = reference.encode(text, add_special_tokens=False)
    assert encoder.tokenizer.offsets(text) == whole.offsets
    frame = encoder.tokenizer.frames[1]
    for limit in (64, 8192) if name in ("words", "digits") else (64,):
        room = limit - frame.size
        for side, kept in (("right", whole.ids[:room]), ("left", whole.ids[-room:])):
            (row,) = encoder.varied(max_tokens=limit, truncation_side=side).encode([[text]])
            assert row.ids == frame.around([kept])
            assert row.truncated == (len(whole.ids) > room)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_longer_of_a_long_pair_keeps_the_odd_token(smol, side):
    reference, encoder = smol
    # The query has fewer characters than the first two documents, and more tokens than one.
    query, *documents = "7" * 40_000, " weather" * 39_999, " weather" * 40_000, " no" * 40_001, "a"
    rows = encoder.varied(max_tokens=9, truncation_side=side).encode(
        [query, it] for it in documents
    )
    (seven,) = reference.encode("7").ids
    assert [(row.ids.count(seven), len(row.ids)) for row in rows] == [
        (5, 9),
        (4, 9),
        (4, 9),
        (8, 9),
    ]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_conversation_has_the_tokens_of_its_whole_text(smol, side):
    reference, encoder = smol
    messages = [{"role": "user", "content": drawn(WORDS, count)} for count in range(300)]
    text = "".join(f"<|im_start|>user\n{each['content']}<|im_end|>\n" for each in messages)
    ids = reference.encode(text).ids
    encoder = encoder.varied(max_tokens=32768, truncation_side=side, keep_chat_suffix=False)
    assert len(ids) > 32768
    assert encoder.encode([[messages]])[0].ids == (ids[:32768] if side == "right" else ids[-32768:])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["words", "chinese"])
def test_what_is_read_follows_the_tokens_that_are_used(smol, reads, name, side):
    encoder, huge = smol[1].varied(truncation_side=side), TEXTS[name] * 40
    templated = encoder.varied(template="Is {document} about {query}?")
    encoder.encode([[huge], [huge, huge + "."], [[{"role": "system", "content": huge}]]])
    templated.encode([[huge, huge]])
    with pytest.raises(ValueError, match="no room"):
        encoder.varied(task="embed").encode([["a"]], instruction=huge)
    assert sum(len(text) for texts in reads for text in texts) < len(huge) / 10


def test_the_tokenizer_never_gets_much_at_once(smol, reads):
    encoder = smol[1].varied(max_tokens=2**17)
    rows = encoder.encode([[" " * 10 * WINDOW], *[[TEXTS["words"][:WINDOW]]] * 10])
    assert not any(row.truncated for row in rows)
    assert max(sum(map(len, texts)) for texts in reads) <= 4 * WINDOW


def test_a_conversation_of_nothing_but_special_tokens_is_refused(smol):
    with pytest.raises(ValueError, match="at most 100,000 special tokens"):
        smol[1].encode([[[{"role": "user", "content": "<|im_end|>" * 50_001}] * 2]])


def test_a_query_is_read_once_for_all_its_documents(smol, reads):
    (reference, encoder), query, last = smol, "Why? " * 300, LastQuery()
    pairs = [[query, f"Document {number}"] for number in range(64)] + [["Other", "Document"]]
    rows = encoder.encode(pairs[:32], query=last) + encoder.encode(pairs[32:], query=last)
    assert [text for texts in reads for text in texts if "Why" in text] == [query]
    reference = Tokenizer.from_str(reference.to_str())
    reference.enable_truncation(512)
    assert [row.ids for row in rows] == [reference.encode(*pair).ids for pair in pairs]
