"""Real weights: SmolLM2's logits after every token of a few sentences, on every back end."""

import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from tests.support.checkpoints import plant_outliers
from tests.support.reference import INT8_TOLERANCE, load_reference, padded, relative_error
from tests.support.sessions import open_raw

TEXTS = [
    "Review: A slow start, but the last hour had me in tears.\nSentiment:",
    "My card was charged twice for one order, and I want the 49.90 back.",
    "def area(radius):\n    return math.pi * radius ** 2",
]


class Sample:
    """Each start of each text is a row. Rows share their tokens, so the texts are run only once."""

    def __init__(self, folder):
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.texts = [tokenizer.encode(text).ids for text in TEXTS]
        self.inputs = padded([ids[: end + 1] for ids in self.texts for end in range(len(ids))])
        spread = {id: tokenizer.decode([id]) for id in range(300, tokenizer.get_vocab_size(), 97)}
        self.tokens = {
            id: text for id, text in spread.items() if tokenizer.encode(text).ids == [id]
        }
        self.labels = tuple(self.tokens.values())
        self.expected = self.logits(load_reference(folder))
        narrow = self.logits(load_reference(folder, torch.bfloat16))
        self.bf16_error = relative_error(narrow, self.expected)

    @torch.no_grad()
    def logits(self, model):
        logits = [model(torch.tensor([ids])).logits[0, :, list(self.tokens)] for ids in self.texts]
        return torch.cat(logits).float().numpy()

    def error_of(self, folder):
        return relative_error(open_raw(folder, threads=2)(self.inputs), self.expected)


@pytest.fixture(scope="module")
def sample(smollm2):
    return Sample(smollm2)


@pytest.fixture(scope="module")
def with_outliers(smollm2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outliers")
    model = load_reference(smollm2, torch.bfloat16)
    plant_outliers(model.base_model)
    model.save_pretrained(folder)
    shutil.copy(smollm2 / "tokenizer.json", folder)
    return folder


@pytest.mark.parametrize("source", ["smollm2", "with_outliers"])
def test_no_further_from_fp32_than_pytorch_in_bf16(request, sample, exported, isa, source):
    folder = exported(request.getfixturevalue(source), labels=sample.labels)
    assert sample.error_of(folder) <= sample.bf16_error


def test_int8(smollm2, sample, exported, isa):
    folder = exported(smollm2, labels=sample.labels, weights="int8")
    assert sample.error_of(folder) <= INT8_TOLERANCE


def test_int8_takes_under_70_percent_of_the_space(smollm2, sample, exported):
    def size(**options):
        folder = exported(smollm2, labels=sample.labels, **options)
        return sum(file.stat().st_size for file in folder.iterdir())

    assert size(weights="int8") < 0.7 * size()


def test_a_row_has_the_same_bits_alone(smollm2, sample, exported, isa):
    run = open_raw(exported(smollm2, labels=sample.labels), threads=2)
    short, other = sample.texts[0][:5], sample.texts[1][:9]
    np.testing.assert_array_equal(run(padded([other, short], "left"))[1:], run(padded([short])))
