"""What transformers computes, and inputs to compare it on."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

from onnxruntime_ep_amx.stored.folder import read_config
from tests.support.checkpoints import MODEL_CLASSES, SPECIAL_TOKENS, VOCAB_SIZE
from tests.support.sessions import open_raw

# Two float32 runs that order their sums differently. The largest term is the rotary angle, whose
# rounding is 2**-24 of a position in the hundreds. One bf16 rounding would be a hundred times this.
FP32_TOLERANCE = 2e-5
INT8_TOLERANCE = 0.03  # What int8 weights promise.
HEADS = {
    "SequenceClassification": "score",
    "TokenClassification": "tag",
    "CausalLM": "causal",
    "ConditionalGeneration": "causal",
    "MaskedLM": "masked",
    "": "none",
}


def random_rows(lengths, seed=0, vocab_size=VOCAB_SIZE):
    """Lists of ordinary token ids."""
    generator = np.random.default_rng(seed)
    return [generator.integers(len(SPECIAL_TOKENS), vocab_size, n).tolist() for n in lengths]


def padded(rows, side="right", pad_id=0, length=None):
    """The inputs of a session for lists of ids."""
    length = length or max(map(len, rows))
    ids = np.full((len(rows), length), pad_id, np.int64)
    mask = np.zeros_like(ids)
    for index, row in enumerate(rows):
        place = slice(0, len(row)) if side == "right" else slice(length - len(row), length)
        ids[index, place], mask[index, place] = row, 1
    return {"input_ids": ids, "attention_mask": mask}


def load_reference(checkpoint, dtype=torch.float32):
    """The checkpoint in transformers, as the class that it declares."""
    (architecture,) = json.loads(Path(checkpoint, "config.json").read_text())["architectures"]
    model_class = MODEL_CLASSES[HEADS[architecture.partition("For")[2]]]
    transformers.logging.disable_progress_bar()
    return model_class.from_pretrained(checkpoint, dtype=dtype).eval()


@torch.no_grad()
def reference_logits(model, rows, label_ids=None):
    """Logits of each row alone. A causal model gives those of `label_ids` at the last token."""
    logits = [model(input_ids=torch.tensor([row]), use_cache=False).logits[0] for row in rows]
    if label_ids is not None:
        logits = [tokens[-1, label_ids] for tokens in logits]
    return torch.stack(logits).float().numpy()


@torch.no_grad()
def reference_embeddings(model, rows):
    """The last token's final hidden state of each row alone, at unit length."""
    states = [model.base_model(torch.tensor([row])).last_hidden_state[0, -1] for row in rows]
    return torch.nn.functional.normalize(torch.stack(states).float()).numpy()


def second_half(row):
    """Token types for a row, as if it were a pair."""
    return [int(index >= len(row) / 2) for index in range(len(row))]


def has_token_types(config):
    return config.get("type_vocab_size", 0) > 1


def _inputs(model, row):
    inputs = {"input_ids": torch.tensor([row])}
    if has_token_types(model.config.to_dict()):
        inputs["token_type_ids"] = torch.tensor([second_half(row)])
    return inputs


@torch.no_grad()
def reference_outputs(model, rows):
    """A classifier's logits for each row alone, or for each token of each, with token types."""
    outputs = [torch.atleast_2d(model(**_inputs(model, row)).logits[0]) for row in rows]
    return torch.cat(outputs).float().numpy()


@torch.no_grad()
def reference_means(model, rows):
    """The mean of the final hidden states of each row alone, at unit length."""
    states = [model.base_model(**_inputs(model, row)).last_hidden_state[0] for row in rows]
    return torch.nn.functional.normalize(torch.stack([s.float().mean(0) for s in states])).numpy()


def open_rows(folder, threads=1):
    """A function from rows, and how to pad them, to what `reference_outputs` gives."""
    run, typed = open_raw(folder, threads), has_token_types(read_config(folder))

    def outputs(rows, side="right", pad_id=0, length=None):
        inputs = padded(rows, side, pad_id, length)
        if typed:
            types = padded([second_half(row) for row in rows], side, length=length)
            inputs["token_type_ids"] = types["input_ids"]
        result = run(inputs)
        assert np.isfinite(result).all()
        return result[inputs["attention_mask"] == 1] if result.ndim == 3 else result

    return outputs


def relative_error(actual, expected):
    """The L2 distance of two whole outputs, over the length of the expected one."""
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
