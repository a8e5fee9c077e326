"""Adapters that PEFT saves, against what PEFT computes with them."""

import contextlib
import json
import shutil

import peft
import pytest
import torch
import transformers

from onnxruntime_ep_amx.export import export_model
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import read_config, read_manifest
from tests.support.checkpoints import (
    MODEL_CLASSES,
    edit_config,
    edit_tensors,
    is_decoder,
    make_checkpoint,
    token_ids,
)
from tests.support.families import FAMILIES, TAGGERS
from tests.support.hybrids import make_hybrid
from tests.support.reference import (
    FP32_TOLERANCE,
    open_rows,
    padded,
    random_rows,
    reference_embeddings,
    reference_logits,
    reference_outputs,
    relative_error,
)
from tests.support.sessions import open_raw

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ROWS = random_rows([1, 9, 20])
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LINEAR = r".*\.\d\..*(_proj|_lin|lin\d|fc\d|query|key|value|dense|attn\.[qkvo]|W(qkv|i|o))"
TASK_TYPES = {
    "score": "SEQ_CLS",
    "causal": "CAUSAL_LM",
    "tag": "TOKEN_CLS",
    "none": "FEATURE_EXTRACTION",
}


@torch.no_grad()
def train(base, folder, head="score", vocab_size=None, **options):
    """Save an adapter whose every trainable tensor has moved, and return the unmerged model."""
    torch.manual_seed(0)
    model = MODEL_CLASSES[head].from_pretrained(base, dtype=torch.float32, num_labels=5)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**{"task_type": TASK_TYPES[head]} | options))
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
        {"vocab_size": 430, "modules_to_save": ["embed_tokens"]},
        {"vocab_size": 430, "trainable_token_indices": [429, ROWS[1][2]]},
        {"trainable_token_indices": {"embed_tokens": ROWS[1]}},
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
    assert (out / "tokenizer.json").exists()  # Its base has one.


@pytest.mark.parametrize(
    ("case", "head"),
    [*((case, "score") for case in FAMILIES), *((case, "tag") for case in TAGGERS)],
)
def test_every_family(tmp_path, out, case, head):
    family = FAMILIES[case].family
    base = FAMILIES[case].save(tmp_path / "base", "causal" if is_decoder(family) else "masked")
    # PEFT saves only the last layer of a head by itself.
    saved = {"modernbert": None, "eurobert": ["dense"]}.get(family, ["pooler"])
    saved = saved if head == "score" else None
    model = train(base, tmp_path / "adapter", head, target_modules=LINEAR, modules_to_save=saved)
    export_model(tmp_path / "adapter", out, fuse=False)
    assert relative_error(open_rows(out)(ROWS), reference_outputs(model, ROWS)) < FP32_TOLERANCE


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
def test_recurrent_mixers(tmp_path, out, family):
    base = make_hybrid(tmp_path / "base", family, outliers=False)
    model = train(base, tmp_path / "adapter", "causal", target_modules="all-linear")
    export_model(tmp_path / "adapter", out, fuse=False, labels={"a": "no", "b": "yes"})
    expected = reference_logits(model, ROWS, token_ids(["no", "yes"]))
    assert relative_error(open_rows(out)(ROWS), expected) < FP32_TOLERANCE


@pytest.mark.parametrize(
    ("case", "head", "options"),
    [
        ("roberta", "score", {"target_modules": "all-linear"}),
        (
            "roberta",
            "tag",
            {"target_modules": ["dense"], "task_type": None, "modules_to_save": ["classifier"]},
        ),
        ("distilbert", "score", {"target_modules": ["word_embeddings", "position_embeddings"]}),
        ("gemma3", "score", {"target_modules": ["embed_tokens"]}),
    ],
    ids=str,
)
def test_other_targets(tmp_path, out, case, head, options):
    base = FAMILIES[case].save(tmp_path / "base", "causal" if case == "gemma3" else "masked")
    model = train(base, tmp_path / "adapter", head, **options)
    export_model(tmp_path / "adapter", out, fuse=False)
    assert relative_error(open_rows(out)(ROWS), reference_outputs(model, ROWS)) < FP32_TOLERANCE


def test_a_head_that_peft_saved_only_in_part_is_refused(tmp_path, out):
    base = FAMILIES["deberta-v3"].save(tmp_path / "base", "masked")
    train(base, tmp_path / "adapter", target_modules=["query_proj"])
    with pytest.raises(AmxError, match=r"pooler\.dense\.weight is missing.*modules_to_save"):
        export_model(tmp_path / "adapter", out)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["k_proj"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["lm_head"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens", "lm_head"], "vocab_size": 430},
        {"modules_to_save": ["embed_tokens"], "vocab_size": 430},
        {"trainable_token_indices": token_ids(["yes"])},
        {"trainable_token_indices": {"lm_head": token_ids(["yes"])}},
        {
            "trainable_token_indices": {
                "embed_tokens": token_ids(["no"]),
                "lm_head": token_ids(["yes"]),
            }
        },
    ],
    ids=str,
)
def test_a_causal_adapter_takes_labels(tmp_path, out, options, tied):
    base = make_checkpoint(tmp_path / "base", head="causal", tie_word_embeddings=tied)
    model = train(base, tmp_path / "adapter", "causal", **options)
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


@pytest.mark.parametrize("base_pad_id", [None, 1])
def test_without_a_config_it_pools_before_the_tokenizers_pad_token(tmp_path, out, base_pad_id):
    base = make_checkpoint(
        tmp_path / "base", head="causal", closing_token=True, pad_token_id=base_pad_id
    )
    model = train(base, tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    if base_pad_id is not None:
        tokenizer.save_pretrained(tmp_path / "adapter")
    model.config.pad_token_id = tokenizer.pad_token_id  # As training must, to make batches.
    rows = tokenizer(["the movie was good", "bad"])["input_ids"]
    logits = open_rows(export_model(tmp_path / "adapter", out, fuse=False))(rows)
    assert relative_error(logits, reference_logits(model, rows)) < FP32_TOLERANCE


@pytest.mark.parametrize("head", ["score", "causal"])
def test_merged_weights_beside_their_adapter_are_merged_once(causal, tmp_path, out, head, capsys):
    both, labels = tmp_path / "both", {"a": "no", "b": "yes"} if head == "causal" else None
    model = train(causal, both, head)
    expected = reference_logits(model, ROWS, labels and token_ids(labels.values()))
    fresh = MODEL_CLASSES[head].from_pretrained(causal, dtype=torch.float32, num_labels=5)
    peft.PeftModel.from_pretrained(fresh, both).merge_and_unload().save_pretrained(both)
    shutil.copy(causal / "tokenizer.json", both)
    for base in (None, both):
        export_model(both, out, base=base, labels=labels, fuse=False)
        assert relative_error(open_rows(out)(ROWS), expected) < FP32_TOLERANCE
    assert capsys.readouterr().err.count("merged in") == 1


@pytest.mark.parametrize(("head", "moved"), [("score", True), ("causal", False)])
def test_an_adapter_saved_into_its_bases_folder_is_merged(causal, tmp_path, out, head, moved):
    labels = {"a": "no", "b": "yes"} if head == "causal" else None
    expected = reference_logits(
        train(causal, causal, head), ROWS, labels and token_ids(labels.values())
    )
    both = causal.rename(tmp_path / "moved") if moved else causal
    export_model(both, out, base=both, labels=labels, fuse=False)
    assert relative_error(open_rows(out)(ROWS), expected) < FP32_TOLERANCE


def test_a_key_that_peft_ignores_and_compiled_names_change_nothing(adapter, out, capsys):
    expected = open_rows(export_model(adapter, out, fuse=False))(ROWS)
    edit_config(adapter, CONFIG, unsloth_fixed=True)
    edit_tensors(
        adapter,
        lambda saved: saved.update({f"_orig_mod.{n}": saved.pop(n) for n in list(saved)}),
        WEIGHTS,
    )
    assert (open_rows(export_model(adapter, out, fuse=False))(ROWS) == expected).all()
    assert "unsloth_fixed" in capsys.readouterr().err


def test_an_adapter_with_no_tensors_is_refused(causal, tmp_path, out):
    train(causal, tmp_path / "adapter", "causal", target_modules=".*_proj")
    edit_tensors(tmp_path / "adapter", dict.clear, WEIGHTS)
    with pytest.raises(AmxError, match="no LoRA weights"):
        export_model(tmp_path / "adapter", out, task="embed")


def test_a_4_bit_base_says_what_to_do(adapter, causal, out):
    edit_config(causal, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    with pytest.raises(AmxError, match=r"quantized from .*--base"):
        export_model(adapter, out)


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
        ("task_type", "QUESTION_ANS"),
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
