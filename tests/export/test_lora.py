"""Adapters that PEFT saves, against what PEFT computes with them."""

import contextlib
import json

import peft
import pytest
import torch
import transformers

from onnxruntime_ep_amx.export import export_model
from onnxruntime_ep_amx.folder import read_config, read_manifest
from onnxruntime_ep_amx.messages import AmxError
from tests.support.checkpoints import (
    MODEL_CLASSES,
    edit_config,
    edit_tensors,
    make_checkpoint,
    token_ids,
)
from tests.support.reference import (
    FP32_TOLERANCE,
    padded,
    random_rows,
    reference_embeddings,
    reference_logits,
    relative_error,
)
from tests.support.sessions import open_raw

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ROWS = random_rows([1, 9, 20])
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TASK_TYPES = {"score": "SEQ_CLS", "causal": "CAUSAL_LM", "none": "FEATURE_EXTRACTION"}


@torch.no_grad()
def train(base, folder, head="score", vocab_size=None, **options):
    """Save an adapter whose every trainable tensor has moved, and return the unmerged model."""
    torch.manual_seed(0)
    model = MODEL_CLASSES[head].from_pretrained(base, dtype=torch.float32, num_labels=5)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | options
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=TASK_TYPES[head], **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval().get_base_model()


@pytest.fixture
def adapter(causal, tmp_path):
    train(causal, tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True},
        {"target_modules": "all-linear"},
        {"target_modules": r".*\.1\.mlp\.(up|down)_proj"},
        {"layers_to_transform": 0},
        {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {r"^model\.layers\.1\..*q_proj": 20}},
        {"rank_pattern": {"q_proj": 2}, "use_rslora": True},
        {"modules_to_save": ["embed_tokens", "input_layernorm"]},
        {"target_modules": ["embed_tokens", "o_proj"]},
        {"bias": "all"},
        {"vocab_size": 430},
    ],
    ids=str,
)
def test_a_classifier_is_merged_with_its_saved_head(tmp_path, out, options):
    base = make_checkpoint(tmp_path / "base", "qwen2", "causal")
    model = train(base, tmp_path / "adapter", **options)
    export_model(tmp_path / "adapter", out, fuse=False)
    rows = [*ROWS, [model.config.vocab_size - 1]]
    expected = reference_logits(model, rows)
    assert relative_error(open_raw(out)(padded(rows)), expected) < FP32_TOLERANCE
    assert len(read_config(out)["id2label"]) == 5
    assert read_manifest(out).base == str(base)
    assert (out / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("targets", [["k_proj"], ["embed_tokens"], ["lm_head"]], ids=str)
def test_a_causal_adapter_takes_labels(tmp_path, out, targets, tied):
    base = make_checkpoint(tmp_path / "base", head="causal", tie_word_embeddings=tied)
    model = train(base, tmp_path / "adapter", "causal", target_modules=targets)
    export_model(tmp_path / "adapter", out, labels={"a": "no", "b": "yes"}, fuse=False)
    expected = reference_logits(model, ROWS, token_ids(["no", "yes"]))
    assert relative_error(open_raw(out)(padded(ROWS)), expected) < FP32_TOLERANCE


def test_an_adapter_of_an_embedder_is_an_embedder(tmp_path, out):
    base = make_checkpoint(tmp_path / "Qwen3-Embedding-0.6B", head="none")
    model = train(base, tmp_path / "adapter", "none")
    export_model(tmp_path / "adapter", out, fuse=False)
    expected = reference_embeddings(model, ROWS)
    assert relative_error(open_raw(out)(padded(ROWS)), expected) < FP32_TOLERANCE


def test_a_config_beside_the_adapter_names_the_labels(adapter, causal, out):
    names = dict(enumerate("abcde"))
    trained = transformers.AutoConfig.from_pretrained(causal, id2label=names, pad_token_id=0)
    trained.save_pretrained(adapter)
    config = read_config(export_model(adapter, out, fuse=False))
    assert (list(config["id2label"].values()), config["pad_token_id"]) == (list("abcde"), 0)


def test_base_says_where_a_moved_base_is(adapter, causal, tmp_path, out):
    moved = causal.rename(tmp_path / "moved")
    with pytest.raises(AmxError, match="--base"):
        export_model(adapter, out)
    assert read_manifest(export_model(adapter, out, base=moved, fuse=False)).base == str(moved)


def test_another_base_is_refused(adapter, tmp_path, out):
    other = make_checkpoint(tmp_path / "other", head="causal", hidden_size=48)
    with pytest.raises(AmxError, match=r"lora_A of .* has shape \[4, 72\]"):
        export_model(adapter, out, base=other)


@pytest.mark.parametrize(
    ("dropped", "cause"),
    [
        ("score", "score.weight.* missing"),
        ("layers.1.self_attn.q_proj.lora_B", "lora_B of .* is missing"),
        ("layers.1.self_attn.q_proj", "layers.1.self_attn.q_proj.weight.* missing"),
    ],
)
def test_a_missing_tensor_is_refused(adapter, out, dropped, cause):
    edit_tensors(
        adapter, lambda saved: [saved.pop(n) for n in list(saved) if dropped in n], WEIGHTS
    )
    with pytest.raises(AmxError, match=cause):
        export_model(adapter, out)


def test_dora_as_peft_saves_it_is_refused(causal, tmp_path, out):
    train(causal, tmp_path / "adapter", use_dora=True)
    with pytest.raises(AmxError, match="use_dora"):
        export_model(tmp_path / "adapter", out)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "TOKEN_CLS"),
        ("init_lora_weights", "pissa"),
        ("lora_bias", True),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("trainable_token_indices", [3]),
        ("alora_invocation_tokens", [3]),
        ("use_a_later_variant", True),
    ],
)
def test_other_variants_are_refused_by_name(adapter, out, option, value):
    edit_config(adapter, CONFIG, **{option: value})
    with pytest.raises(AmxError, match=option):
        export_model(adapter, out)


@pytest.mark.parametrize("junk", [-1, "/(", [[]], {"(": []}])
def test_no_value_in_a_config_gives_a_traceback(adapter, out, junk):
    options = json.loads((adapter / CONFIG).read_text())
    for key in options.keys() - {"base_model_name_or_path"}:  # Which would ask the hub.
        (adapter / CONFIG).write_text(json.dumps(options | {key: junk}))
        with contextlib.suppress(AmxError):
            assert (export_model(adapter, out, fuse=False) / "model.onnx").exists()
