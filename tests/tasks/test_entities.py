"""Words and tagging schemes, with published tokenizers and labels that are given, not predicted."""

import functools
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st

from onnxruntime_ep_amx.tasks.tag import find_entities
from onnxruntime_ep_amx.text.schemes import read_tags
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer, load_tokenizer
from onnxruntime_ep_amx.text.windows import Windows
from onnxruntime_ep_amx.text.words import Word
from tests.operators.nodes import seeded

ROBERTA, XLM_R = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"
MULTILINGUAL_BERT = "google-bert/bert-base-multilingual-cased"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Its offsets take in the space before a word.
TOKENIZERS = [ROBERTA, XLM_R, MULTILINGUAL_BERT, SMOLLM2]


@functools.cache
def tokenizer_of(name):
    tokenizer = load_tokenizer(Path(hf_hub_download(name, "tokenizer.json")))
    return TextTokenizer(tokenizer, special_tokens=False, never_special=False)


def words_of(name, text):
    (window,) = Windows(tokenizer_of(name), 512).split(text)
    return window.words


def grouped(sequence, labels=None):
    """Each entity's type, first word and last, from a label for each word."""
    sequence = sequence.split()
    labels = labels or sorted({*sequence})
    scores = np.eye(len(labels), dtype=np.float32)[[*map(labels.index, sequence)]]
    words = [Word(index, index, index) for index in range(len(sequence))]
    return [(it.label, it.start, it.end) for it in find_entities(words, scores, read_tags(labels))]


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see Paris", "see Paris"),
        ("(Paris)", "( Paris )"),
        ("  to\tZürich,\n\nOslo/Bergen\xa0unbelievably ", "to Zürich , Oslo / Bergen unbelievably"),
        ("«Москва» Žižek", "« Москва » Žižek"),
        ("भारत में।", "भारत में ।"),
        ("Zoe\u0308lle", "Zoe\u0308lle"),
        ("Ber\xadlin", "Ber\xadlin"),
        ("在Paris住", "在 Paris 住"),
        (" \n", ""),
    ],
)
def test_words_are_the_same_with_every_tokenizer(name, text, expected):
    assert [text[it.start : it.end] for it in words_of(name, text)] == expected.split()


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize(
    ("text", "place"),
    [("我去了北京看长城", "北京"), ("昨日パリに行く", "パリ"), ("ไปกรุงเทพวันนี้", "กรุงเทพ")],
)
def test_a_name_is_found_in_a_script_without_spaces(name, text, place):
    start, end = text.index(place), text.index(place) + len(place)
    is_inside = [int(start <= first < end) for first, _ in tokenizer_of(name).offsets(text)]
    scores = np.eye(2, dtype=np.float32)[is_inside]
    (entity,) = find_entities(words_of(name, text), scores, read_tags(["O", "I-LOC"]))
    assert (entity.start, entity.end) == (start, end)


def test_an_emoji_does_not_swallow_a_name():
    for name in ROBERTA, XLM_R:
        assert words_of(name, "❤️Paris")[-1][1:] == (2, 7)


def test_a_word_has_its_label_at_its_first_token_even_if_that_is_a_space():
    tokenizer, text = tokenizer_of(XLM_R), "in Ñuñoa"
    assert [*map(tokenizer.token, tokenizer.ids([text])[0])][:2] == ["▁in", "▁"]
    assert words_of(XLM_R, text) == [(0, 0, 2), (1, 3, 8)]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_words_never_overlap_and_hold_no_space(name):
    @seeded(100)
    @given(st.text("aB1é\u0301 \n(.'-🎉北京กุ\u200d", max_size=16))
    def check(text):
        words = words_of(name, text)
        assert all(one.end <= other.start for one, other in pairwise(words))
        assert all([text[start:end]] == text[start:end].split() for _, start, end in words)

    check()


@pytest.mark.parametrize(
    ("sequence", "expected"),
    [
        ("B-PER E-PER S-PER S-PER", [("PER", 0, 1), ("PER", 2, 2), ("PER", 3, 3)]),
        ("I-PER I-PER B-PER O I-LOC", [("PER", 0, 1), ("PER", 2, 2), ("LOC", 4, 4)]),  # IOB1
        ("I-PER E-PER I-PER", [("PER", 0, 1), ("PER", 2, 2)]),  # IOE1
        ("I-PER I-PER I-LOC", [("PER", 0, 1), ("LOC", 2, 2)]),
        ("PER PER O LOC", [("PER", 0, 1), ("LOC", 3, 3)]),
        ("b-per i-per o b-per", [("per", 0, 1), ("per", 3, 3)]),
        ("B I O B", [("ENTITY", 0, 1), ("ENTITY", 3, 3)]),
        ("B-DATE-OF-BIRTH I-DATE-OF-BIRTH B-O", [("DATE-OF-BIRTH", 0, 1)]),
        ("B-TYPE-B I-TYPE-B", [("TYPE-B", 0, 1)]),
        # A model may break its scheme's rules. No word that it has marked is lost.
        ("E-PER E-PER B-PER O M-PER", [("PER", 0, 0), ("PER", 1, 1), ("PER", 2, 2), ("PER", 4, 4)]),
        # These are plain names.
        ("E-MAIL E-MAIL ZIP-CODE", [("E-MAIL", 0, 1), ("ZIP-CODE", 2, 2)]),
        ("HEPATITIS_B HEPATITIS_B FLU", [("HEPATITIS_B", 0, 1), ("FLU", 2, 2)]),
    ],
)
def test_what_labels_mean(sequence, expected):
    assert grouped(sequence) == expected


@seeded(200)
@given(
    st.lists(
        st.tuples(st.sampled_from(["O", "PER", "WORK_OF-ART"]), st.integers(1, 4)), min_size=1
    ),
    # The letters of a first, an inner, a last and an only word.
    st.sampled_from(["BIIB", "IIEE", "BIES", "BILU", "BMES", "BMEW"]),
    st.sampled_from(["{0}-{1}", "{0}_{1}", "{1}-{0}", "{1}_{0}"]),
)
def test_entities_come_back_from_every_scheme(runs, scheme, form):
    sequence, expected = [], []
    for type, length in runs:
        places = scheme[3] if length == 1 else scheme[0] + scheme[1] * (length - 2) + scheme[2]
        if type != "O":
            expected.append((type, len(sequence), len(sequence) + length - 1))
        sequence += ["O" if type == "O" else form.format(place, type) for place in places]
    every = {form.format(place, type) for place in scheme for type in ("PER", "WORK_OF-ART")}
    assert grouped(" ".join(sequence), ["O", *sorted(every)]) == expected
