"""Checkpoints that cannot be exported rightly are refused, with their cause."""

import contextlib
import json
import shutil

import pytest
import safetensors.torch
import torch

from onnxruntime_ep_amx.export import export_model
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import read_architecture
from onnxruntime_ep_amx.messages import AmxError
from tests.support.checkpoints import edit_config, edit_tensors, make_checkpoint
from tests.support.families import FAMILIES

INDEX = "model.safetensors.index.json"


def assert_refused(checkpoint, out, cause, **options):
    with pytest.raises(AmxError, match=cause):
        export_model(checkpoint, out, **options)
    assert not list(out.parent.glob(f"*{out.name}*"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"model_type": "qwen3_moe", "architectures": ...}, "qwen3_moe"),
        ({"architectures": ["Qwen3ForQuestionAnswering"]}, "Qwen3ForQuestionAnswering"),
        ({"auto_map": {"AutoModel": "modeling.Custom"}}, "auto_map"),
        ({"hidden_act": "mish"}, "hidden_act.*mish"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config.*gptq"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 4.0}}, "longrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "rope_parameters"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"head_dim": 21}, "head_dim"),
        ({"hidden_size": ...}, "hidden_size"),
        ({"id2label": {"1": "a", "2": "b", "3": "c"}}, "id2label"),
        ({"id2label": {"0": "a", "1": "b"}}, r"score.weight has shape \[3, 72\]"),
        ({"num_hidden_layers": 3, "layer_types": ...}, "layers.2.* is missing"),
        ({"intermediate_size": 100}, r"gate_proj.weight has shape \[108, 72\].*\[100, 72\]"),
    ],
)
def test_config(classifier, out, changes, cause):
    edit_config(classifier, **changes)
    assert_refused(classifier, out, cause)


@pytest.mark.parametrize(
    ("model_type", "name", "nearest"),
    [
        ("qwen3_moe", "Qwen3MoeForCausalLM", "nearest family that works is qwen3,"),
        ("gemma2", "Gemma2Model", "nearest family that works is gemma3_text,"),
        ("deberta", "DebertaModel", "nearest family that works is deberta-v2,"),
        ("xlm-roberta-xl", "XLMRobertaXLModel", "nearest family that works is xlm-roberta,"),
        ("gpt2", "GPT2LMHeadModel", "nearest family that works is llama,"),
        ("xlnet", "XLNetModel", "nearest family that works is bert,"),
        ("electra", "ElectraForMultipleChoice", "bare ElectraModel.*SequenceClassification"),
    ],
)
def test_a_refusal_names_the_architecture_and_the_nearest_that_works(model_type, name, nearest):
    with pytest.raises(AmxError, match=f"{name}.*{nearest}.*InferenceSession"):
        read_architecture({"model_type": model_type, "architectures": [name]})


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("bert", "is_decoder", True),
        ("bert", "is_causal", True),
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "pruned_heads", {"0": [1]}),
        ("roberta", "max_position_embeddings", 2),
        ("distilbert", "activation", "mish"),
        ("mpnet", "relative_attention_num_buckets", 64),
        ("modernbert", "classifier_pooling", "max"),
        ("modernbert", "layer_types", ["full_attention"]),
        ("deberta-v3", "conv_kernel_size", 3),
        ("deberta-v3", "embedding_size", 32),
        ("nomic_bert", "prenorm", True),
        ("nomic_bert", "rotary_emb_base", 50),
        ("nomic_bert", "moe_every_n_layers", 2),
        ("qwen2 with a window", "auto_map", {"AutoModel": "modeling.Custom"}),
        ("gte", "position_embedding_type", "absolute"),
        ("gte", "layer_norm_type", "rms_norm"),
        ("gte", "logn_attention_scale", True),
        ("jina_v3", "rotary_emb_interleaved", True),
        ("eurobert", "classifier_pooling", "max"),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("llama, bidirectional", "use_sliding_window", True),
    ],
)
def test_a_familys_own_setting(tmp_path, out, case, key, value):
    checkpoint = FAMILIES[case].save(tmp_path / "checkpoint")
    edit_config(checkpoint, **{key: value})
    assert_refused(checkpoint, out, key)


@pytest.mark.parametrize("case", FAMILIES)
def test_no_value_in_a_familys_config_gives_a_traceback(tmp_path, case):
    config = json.loads((FAMILIES[case].save(tmp_path) / "config.json").read_text())
    rope = Config(config).section("rope_parameters")
    for junk in (None, 0, 1, -1, 10**12, 0.5, "text", [[]], {"a": []}):
        changes = [{key: junk} for key in config]
        changes += [{"rope_parameters": rope | {key: junk}} for key in rope]
        for change in changes:
            with contextlib.suppress(AmxError):
                assert read_architecture(config | change).layers


@pytest.mark.parametrize("junk", [None, -1, 10**12, "text", [[]], {"a": []}])
def test_no_value_in_a_config_gives_a_traceback(classifier, out, junk):
    config = json.loads((classifier / "config.json").read_text())
    for key in [*config, "num_labels", "rope_scaling"]:
        (classifier / "config.json").write_text(json.dumps(config | {key: junk}))
        with contextlib.suppress(AmxError):
            assert (export_model(classifier, out, fuse=False) / "model.onnx").exists()


@pytest.mark.parametrize("name", ["score.weight", "model.layers.1.self_attn.k_norm.weight"])
def test_missing_tensor(classifier, out, name):
    edit_tensors(classifier, lambda tensors: tensors.pop(name))
    assert_refused(classifier, out, f"{name.removeprefix('model.')} is missing")


def test_missing_head_of_an_untied_causal_model(causal, out):
    edit_tensors(causal, lambda tensors: tensors.pop("lm_head.weight"))
    assert_refused(causal, out, "lm_head.weight is missing", labels={"a": "yes", "b": "no"})


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.embed_tokens.weight", torch.nan),
        ("model.layers.1.mlp.down_proj.weight", torch.inf),
        ("model.layers.0.self_attn.q_norm.weight", torch.nan),
        ("model.norm.weight", -torch.inf),
        ("score.weight", torch.nan),
    ],
)
def test_non_finite_tensor(classifier, out, name, value, fuse):
    edit_tensors(classifier, lambda tensors: tensors[name].view(-1)[-1].fill_(value))
    assert_refused(classifier, out, f"{name} .* not finite", fuse=fuse)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_tensor(classifier, out, dtype):
    name = "model.layers.0.mlp.up_proj.weight"
    edit_tensors(classifier, lambda tensors: tensors.update({name: tensors[name].to(dtype)}))
    assert_refused(classifier, out, f"{name} .* is (I8|F8_E4M3)", fuse=False)


def test_an_unused_tensor_is_reported(classifier, out, capsys):
    edit_tensors(classifier, lambda tensors: tensors.update({"model.norm.bias": torch.ones(72)}))
    export_model(classifier, out, fuse=False)
    assert "norm.bias" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_file_cut_short(classifier, out, file, kept):
    content = (classifier / file).read_bytes()
    (classifier / file).write_bytes(content[: int(kept * len(content))])
    assert_refused(classifier, out, file)


def test_config_as_windows_saves_it(classifier, out):
    config = classifier / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert (export_model(classifier, out, fuse=False) / "model.onnx").exists()


def test_no_such_checkpoint(classifier, tmp_path, out):
    assert_refused(tmp_path / "absent", out, "no folder")
    assert_refused(classifier / "model.safetensors", out, "is a file")
    assert_refused(tmp_path, out, "config.json")
    assert_refused(
        export_model(classifier, tmp_path / "first", fuse=False), out, "exported already"
    )


@pytest.mark.parametrize(
    ("best", "named"),
    [(None, "last.*checkpoint-1000$"), ("/old/checkpoint-500", "best.*run/checkpoint-500$")],
)
def test_trainers_output_folder_says_which_step_to_name(classifier, tmp_path, out, best, named):
    for step in (500, 1000):
        folder = shutil.copytree(classifier, tmp_path / f"run/checkpoint-{step}")
        (folder / "trainer_state.json").write_text(json.dumps({"best_model_checkpoint": best}))
    assert_refused(tmp_path / "run", out, named)


def test_a_value_head_says_what_to_do(causal, out):
    head = {"v_head.summary.weight": torch.ones(1, 72), "v_head.summary.bias": torch.ones(1)}
    safetensors.torch.save_file(head, causal / "value_head.safetensors")
    assert_refused(causal, out, "value_head.safetensors.*save it as a sequence classifier")
    assert export_model(causal, out, labels={"a": "no", "b": "yes"}, fuse=False) == out


def test_no_weights(classifier, out):
    (classifier / "model.safetensors").unlink()
    assert_refused(classifier, out, "no model.safetensors and no pytorch_model.bin")


@pytest.mark.parametrize("place", ["../{shard}", "{tmp_path}/{shard}"])
def test_an_index_leads_nowhere_outside_its_folder(tmp_path, out, place):
    checkpoint = make_checkpoint(tmp_path / "sharded", sharded=True)
    shard = min(checkpoint.glob("*.safetensors")).name
    (checkpoint / shard).rename(tmp_path / shard)
    assert_refused(checkpoint, out, f"{shard} is missing")
    index = (checkpoint / INDEX).read_text()
    (checkpoint / INDEX).write_text(index.replace(shard, place.format(**locals())))
    assert_refused(checkpoint, out, "outside its folder")
