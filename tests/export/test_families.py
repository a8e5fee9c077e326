"""Every family's unfused graph, in stock ONNX Runtime, against transformers in fp32."""

import numpy as np
import onnx
import pytest
import torch
from numpy.testing import assert_array_equal
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

from onnxruntime_ep_amx import Classifier
from onnxruntime_ep_amx.export import export_model
from onnxruntime_ep_amx.export.families import deberta, families, mpnet
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import read_manifest
from tests.support.checkpoints import (
    declare_mean_pooling,
    edit_config,
    edit_tensors,
    is_decoder,
    token_ids,
)
from tests.support.families import CASES, FAMILIES, TAGGERS
from tests.support.hybrids import HYBRIDS
from tests.support.reference import (
    FP32_TOLERANCE,
    load_reference,
    open_rows,
    padded,
    random_rows,
    reference_logits,
    reference_means,
    reference_outputs,
    relative_error,
)
from tests.support.sessions import open_raw

ROWS = random_rows([1, 7, 33, 150])


def assert_exports(checkpoint, out, expected=None, rows=ROWS, **options):
    if expected is None:
        expected = reference_outputs(load_reference(checkpoint), rows)
    run = open_rows(export_model(checkpoint, out, fuse=False, **options))
    for side in ("left", "right"):
        assert relative_error(run(rows, side), expected) < FP32_TOLERANCE


def test_the_table_holds_every_family():
    only_in_own_code = {"new", "jina_bert"}  # test_own_code.py has these.
    tested_apart = {"dinov2", "vit", *HYBRIDS, *only_in_own_code}
    assert {case.family for case in CASES.values()} == set(families()) - tested_apart


@pytest.mark.parametrize("case", CASES)
def test_sequence_classifier(tmp_path, out, case, capsys):
    assert_exports(CASES[case].save(tmp_path / "checkpoint"), out)
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    assert "no use for" not in capsys.readouterr().err


@pytest.mark.parametrize("case", TAGGERS)
def test_token_classifier(tmp_path, out, case):
    assert_exports(CASES[case].save(tmp_path / "checkpoint", "tag"), out)
    with pytest.raises(AmxError, match="exported to tag"):
        Classifier(out)


@pytest.mark.parametrize("has_head", [False, True], ids=["bare", "language model"])
@pytest.mark.parametrize("case", FAMILIES)
def test_embedder(tmp_path, out, case, has_head, capsys):
    head = "causal" if is_decoder(CASES[case].family) else "masked"
    checkpoint = CASES[case].save(tmp_path / "checkpoint", head if has_head else "none")
    declare_mean_pooling(checkpoint)
    expected = reference_means(load_reference(checkpoint), ROWS)
    assert_exports(checkpoint, out, expected)
    assert "no use for" not in capsys.readouterr().err


def test_gemmas_label_tokens_are_tied_and_capped(tmp_path, out):
    checkpoint = CASES["gemma3"].save(
        tmp_path / "checkpoint", "causal", final_logit_softcapping=3.0
    )
    edit_config(checkpoint, tie_word_embeddings=...)
    expected = reference_logits(load_reference(checkpoint), ROWS, token_ids(["no", "yes"]))
    assert_exports(checkpoint, out, expected, labels={"a": "no", "b": "yes"})


OTHER_SPELLINGS = {
    "modernbert": {
        "global_rope_theta": 5e4,
        "local_rope_theta": 300.0,
        "global_attn_every_n_layers": 2,
    },
    "gemma3": {
        "rope_theta": 5e4,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 2,
    },
    "mistral": {"layer_types": ["full_attention", "sliding_attention"]},
    "qwen2 with a window": {
        "rope_scaling": {"type": "yarn", "factor": 2.0},
        "max_window_layers": 0,
    },
    "nomic_bert": {
        "auto_map": {"AutoModel": "own.NomicBertModel"},
        "rotary_emb_base": 1000,
        "prenorm": False,
    },
}
DEFAULTED = [
    *("layer_types", "rope_parameters", "rope_theta", "layer_norm_eps", "rms_norm_eps", "norm_eps"),
    *("hidden_act", "hidden_activation", "activation", "query_pre_attn_scalar", "local_attention"),
    *("classifier_pooling", "classifier_activation", "pooler_hidden_act", "sliding_window_pattern"),
]


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        *((case, {}) for case in FAMILIES),
        *OTHER_SPELLINGS.items(),
        ("mistral", {"sliding_window": None}),
    ],
)
def test_a_silent_or_older_config_means_what_it_means_to_transformers(tmp_path, out, case, changes):
    checkpoint = CASES[case].save(tmp_path / "checkpoint")
    edit_config(checkpoint, **dict.fromkeys(DEFAULTED, ...) | changes)
    assert_exports(checkpoint, out)


def test_old_names_and_integer_buffers(tmp_path, out, capsys):
    def age(tensors):
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace("weight", "gamma").replace("bias", "beta")] = tensors.pop(name)
        tensors["bert.embeddings.position_ids"] = torch.arange(1024)[None]

    checkpoint = CASES["bert"].save(tmp_path / "checkpoint")
    edit_tensors(checkpoint, age)
    assert_exports(checkpoint, out)
    assert "no use for" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("case", "head"), [("bert", "score"), ("roberta", "score"), ("roberta", "tag")]
)
def test_a_config_that_names_no_class_is_told_by_its_tensors(tmp_path, out, case, head):
    checkpoint = CASES[case].save(tmp_path / "checkpoint", head)
    expected = reference_outputs(load_reference(checkpoint), ROWS)
    edit_config(checkpoint, architectures=...)
    assert_exports(checkpoint, out, expected)


@pytest.mark.parametrize(("case", "longest"), [("bert", 66), ("roberta", 64), ("mpnet", 64)])
def test_the_longest_text_fills_the_table_of_positions(tmp_path, out, case, longest):
    checkpoint = CASES[case].save(tmp_path / "checkpoint", max_position_embeddings=66)
    rows = random_rows([longest, 3])
    expected = reference_outputs(load_reference(checkpoint), rows)
    run = open_rows(export_model(checkpoint, out, fuse=False))
    assert read_manifest(out).max_tokens == longest
    for side in ("left", "right"):
        assert relative_error(run(rows, side, length=100), expected) < FP32_TOLERANCE


@pytest.mark.parametrize("case", ["roberta", "mpnet", "distilbert", "modernbert", "deberta-v3"])
def test_holes_in_the_mask_and_pad_ids_in_the_text(tmp_path, out, case):
    checkpoint = CASES[case].save(tmp_path / "checkpoint")
    inputs = padded(ROWS[2:], pad_id=1)
    inputs["attention_mask"][0, 4:9], inputs["input_ids"][1, 10:12] = 0, 1
    tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
    expected = load_reference(checkpoint)(**tensors).logits.detach().numpy()
    logits = open_raw(export_model(checkpoint, out, fuse=False))(inputs)
    assert relative_error(logits, expected) < FP32_TOLERANCE


def test_every_distance_has_its_bucket_in_the_published_models():
    distances = torch.arange(-5000, 5001)
    assert_array_equal(
        mpnet.buckets(distances.numpy()), MPNetEncoder.relative_position_bucket(distances)
    )
    expected = np.clip(make_log_bucket_position(-distances, 256, 512).numpy() + 256, 0, 511)
    assert_array_equal(deberta.buckets(distances.numpy(), 256, 512), expected)


@pytest.mark.parametrize(
    ("head", "options", "cause"),
    [
        ("score", {"task": "tag"}, "token"),
        ("tag", {"task": "classify"}, "token"),
        ("masked", {"labels": {"a": "no", "b": "yes"}}, "causal model"),
    ],
)
def test_a_task_needs_its_head(tmp_path, out, head, options, cause):
    with pytest.raises(AmxError, match=cause):
        export_model(CASES["bert"].save(tmp_path / "checkpoint", head), out, **options)
