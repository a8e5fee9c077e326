"""Checkpoints in the layouts of their own code, against the same model built from transformers."""

import json
import re

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch.nn import Sequential
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.export.families import jina_bert
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import MODEL_FILE, read_manifest
from onnxruntime_ep_amx.stored.onnx_files import load_model
from tests.support.checkpoints import (
    declare_mean_pooling,
    edit_config,
    edit_tensors,
    make_checkpoint,
    token_ids,
)
from tests.support.declaring import make_bert
from tests.support.families import CASES, as_gte_qwen2, as_new_gte, rename_tensors
from tests.support.reference import (
    FP32_TOLERANCE,
    load_reference,
    open_rows,
    random_rows,
    reference_means,
    reference_outputs,
    relative_error,
)

ROWS = random_rows([1, 17, 90])
JINAS_CODE = {"AutoConfig": "jinaai/flash--configuration_xlm_roberta.XLMRobertaFlashConfig"}
USES = ["retrieval.query", "text-matching", "separation"]


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved"


@pytest.fixture
def assert_exports(out, capsys):
    def check(checkpoint, expected, **options):
        run = open_rows(amx.export_model(checkpoint, out, fuse=False, **options))
        assert relative_error(run(ROWS), expected) < FP32_TOLERANCE
        said = capsys.readouterr().err
        assert "no use for" not in said
        return said

    return check


def with_ntk(model, theta, factor):
    """As `NTKScalingRotaryEmbedding` of GTE's own code sets its frequencies."""
    rotary = model.base_model.rotary_emb
    size = 2 * len(rotary.inv_freq)
    rotary.inv_freq = (theta * factor) ** -(torch.arange(0, size, 2) / size) / factor ** (2 / size)
    return model


@pytest.mark.parametrize("factor", [None, 8.0])
def test_gtes_reranker(saved, assert_exports, factor):
    model = with_ntk(load_reference(CASES["gte"].save(saved)), 20_000, factor or 1)
    as_new_gte(saved, "NewForSequenceClassification", factor=factor)
    assert_exports(saved, reference_outputs(model, ROWS))


def test_gte_multilingual_is_an_embedder_though_it_has_a_head(saved, assert_exports):
    model = with_ntk(load_reference(CASES["gte"].save(saved, "tag", num_labels=1)), 20_000, 8)
    as_new_gte(saved, "NewModel", "NewForTokenClassification")
    declare_mean_pooling(saved)
    assert_exports(saved, reference_means(model, ROWS))


@torch.no_grad()
def test_an_adapter_of_modules_that_hold_several(saved, tmp_path, assert_exports):
    as_published = CASES["gte"].save(saved, dtype=torch.float32)
    merged = CASES["gte"].save(tmp_path / "merged", dtype=torch.float32)
    factors = {}

    def merge(tensors):
        for name in filter(re.compile(r"(qkv|up_gate)_proj\.weight").search, tensors):
            a, b = torch.randn(4, 72) / 8, torch.randn(len(tensors[name]), 4) / 8
            tensors[name] += 6 / 4 * b @ a
            module = "base_model.model.new" + name.removeprefix("gte").removesuffix("weight")
            factors.update({f"{module}lora_A.weight": a, f"{module}lora_B.weight": b})

    torch.manual_seed(0)
    edit_tensors(merged, merge)
    as_new_gte(as_published, "NewForSequenceClassification")
    peft.LoraConfig(r=4, lora_alpha=6).save_pretrained(adapter := tmp_path / "adapter")
    safetensors.torch.save_file(factors, adapter / "adapter_model.safetensors")
    expected = reference_outputs(with_ntk(load_reference(merged), 20_000, 8), ROWS)
    assert len(factors) == 8
    assert_exports(adapter, expected, base=as_published)


def stack_adapters(tensors, merged):
    """As Jina v3's own code keeps them. `merged` gets each weight with the second one applied."""
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 2]:
        rows, columns = (weight := tensors.pop(name)).shape
        left, right = torch.randn(3, rows, 4) / 4, torch.randn(3, 4, columns) / 4
        a, b = (left, right) if "embeddings" in name else (right, left)
        merged[name] = weight + left[1] @ right[1] * 2 / 4
        stem = f"roberta.{name.removesuffix('.weight')}.parametrizations.weight"
        tensors |= {f"{stem}.original": weight, f"{stem}.0.lora_A": a, f"{stem}.0.lora_B": b}


def test_jina_v3_with_and_without_its_stacked_adapters(saved, tmp_path, out, assert_exports):
    options = {"dtype": torch.float32, "rope_parameters": {"rope_theta": 300.0}}
    plain = reference_means(load_reference(CASES["jina_v3"].save(saved, "none", **options)), ROWS)
    adapted, merged = CASES["jina_v3"].save(tmp_path / "adapted", "none", **options), {}
    torch.manual_seed(0)
    edit_tensors(saved, lambda tensors: stack_adapters(tensors, merged))
    edit_tensors(adapted, lambda tensors: tensors.update(merged))
    edit_config(saved, model_type=..., architectures=["XLMRobertaModel"], auto_map=JINAS_CODE)
    edit_config(saved, rope_parameters=..., rotary_emb_base=300, position_embedding_type="rotary")
    edit_config(saved, lora_adaptations=USES, lora_rank=4, lora_alpha=2)
    declare_mean_pooling(saved)
    modules = json.loads((saved / "modules.json").read_text())
    modules[0]["type"] = "custom_st.Transformer"
    (saved / "modules.json").write_text(json.dumps(modules))

    assert "--adapter` names it: retrieval.query, text-matching" in assert_exports(saved, plain)
    expected = reference_means(load_reference(adapted), ROWS)
    assert "--adapter" not in assert_exports(saved, expected, adapter="text-matching")
    assert read_manifest(out).overrides["adapter"] == "text-matching"
    assert len(amx.Embedder(out).encode(["good", "bad"])) == 2
    with pytest.raises(AmxError, match=r"no adapter 'query'.*retrieval\.query"):
        amx.export_model(saved, out, adapter="query")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_jina_v3_with_an_adapter_in_a_folder(saved, out, assert_exports):
    declare_mean_pooling(CASES["jina_v3"].save(saved, "none", lora_adaptations=USES))
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "fc1"], init_lora_weights=False)
    model = peft.get_peft_model(load_reference(saved), settings)
    model.save_pretrained(saved / "retrieval_query")
    expected = reference_means(model.get_base_model(), ROWS)
    assert_exports(saved, expected, adapter="retrieval_query")
    for name in ("separation", "../saved/retrieval_query"):
        with pytest.raises(AmxError, match=r"holds no adapter.*text_matching"):
            amx.export_model(saved, out, adapter=name)


def test_jinas_reranker_v2_is_xlm_r_under_other_names(saved, assert_exports):
    expected = reference_outputs(load_reference(CASES["xlm-roberta"].save(saved)), ROWS)

    def join(tensors):
        for name in [name for name in tensors if ".query." in name]:
            parts = [tensors.pop(name.replace("query", it)) for it in ("query", "key", "value")]
            tensors[name.replace("attention.self.query", "mixer.Wqkv")] = torch.cat(parts)

    edit_tensors(saved, join)
    names = {
        "embeddings.LayerNorm": "emb_ln",
        "encoder.layer": "encoder.layers",
        "attention.output.dense": "mixer.out_proj",
        "attention.output.LayerNorm": "norm1",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
        "output.LayerNorm": "norm2",
    }
    rename_tensors(saved, names)
    edit_config(saved, auto_map=JINAS_CODE, position_embedding_type="absolute")
    assert_exports(saved, expected)


def as_jina_bert(folder):
    """JinaBERT is GTE with ALiBi in place of the rotation, under BERT's names."""

    def regroup(tensors):
        for name in list(tensors):
            if "qkv_proj" in name:
                parts = zip(("query", "key", "value"), tensors.pop(name).chunk(3), strict=True)
                tensors |= {name.replace("qkv_proj", f"self.{it}"): x.clone() for it, x in parts}
            elif "up_gate_proj" in name:
                up, gate = tensors.pop(name).chunk(2)
                tensors[name.replace("up_gate_proj", "gated_layers")] = torch.cat([gate, up])

    edit_tensors(folder, regroup)
    names = {"gte.": "bert.", "o_proj": "output.dense", "attn_ln": "attention.output.LayerNorm"}
    rename_tensors(folder, names | {"down_proj": "wo", "mlp_ln": "mlp.layernorm"})
    code = {"AutoConfig": "jinaai/jina-bert-implementation--configuration_bert.JinaBertConfig"}
    edit_config(folder, model_type="bert", architectures=["JinaBertModel"], auto_map=code)
    edit_config(folder, position_embedding_type="alibi", feed_forward_type="geglu")


def blooms_slopes(heads):
    return build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]


def with_alibi(model):
    def bias(module, arguments, inputs):
        columns = torch.arange(inputs["input_ids"].shape[1])
        slopes = blooms_slopes(model.config.num_attention_heads)[None, :, None, None]
        mask = (-slopes * (columns - columns[:, None]).abs()).to(model.dtype)
        return arguments, inputs | {"attention_mask": mask, "position_ids": 0 * columns[None]}

    model.register_forward_pre_hook(bias, with_kwargs=True)
    return model


@pytest.mark.parametrize("heads", [1, 6, 8, 12])
def test_alibis_slopes(heads):
    assert jina_bert.alibi_slopes(heads) == pytest.approx(blooms_slopes(heads).tolist(), rel=1e-5)


@torch.no_grad()
def with_more_norms(model):
    """Norms all of Q and all of K, and adds a layer's input again after its attention's norm."""
    torch.manual_seed(0)
    model.added = {}

    def norm(name):
        module = torch.nn.LayerNorm(72, eps=model.config.layer_norm_eps, dtype=model.dtype)
        for part, parameter in module.named_parameters():
            parameter.copy_((parameter.float() + 0.3 * torch.randn(72)).bfloat16())
            model.added[f"bert.encoder.layer.{name}.{part}"] = parameter.detach()
        return module

    def change(index, layer):
        attention, inputs, last = layer.self_attn, [], norm(f"{index}.layer_norm_1")
        for it in "qk":
            after = norm(f"{index}.attention.self.layer_norm_{it}")
            setattr(attention, f"{it}_proj", Sequential(getattr(attention, f"{it}_proj"), after))
        layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
        layer.post_attention_layernorm.register_forward_hook(lambda *it: last(inputs.pop() + it[2]))

    for index, layer in enumerate(model.base_model.layers):
        change(index, layer)
    return model


def as_qk_normed(folder, added):
    def regroup(tensors):
        for name in [name for name in tensors if "gated_layers" in name]:
            gate, up = tensors.pop(name).chunk(2)
            tensors[name.replace("gated_layers", "up_gated_layer")] = torch.cat([up, gate])
        tensors.update(added)

    edit_tensors(folder, regroup)
    rename_tensors(folder, {"mlp.wo": "mlp.down_layer", "mlp.layernorm": "layer_norm_2"})
    code = "jinaai/jina-bert-v2-qk-post-norm--configuration_bert.JinaBertConfig"
    edit_config(folder, auto_map={"AutoConfig": code})


@pytest.mark.parametrize("qk_normed", [False, True], ids=["plain", "for code"])
def test_jina_bert(saved, tmp_path, assert_exports, qk_normed):
    CASES["gte"].save(saved, max_position_embeddings=8192, num_labels=19)
    exact, rounded = (with_alibi(load_reference(saved, it)) for it in ("float32", "bfloat16"))
    as_jina_bert(saved)
    if qk_normed:
        exact, rounded = map(with_more_norms, (exact, rounded))
        as_qk_normed(saved, exact.added)
    assert_exports(saved, reference_outputs(exact, ROWS))

    fused = amx.export_model(saved, tmp_path / "fused")
    graph = load_model(fused / MODEL_FILE).graph
    assert all(node.domain for node in graph if node.op_type in ("Attention", "MatMul"))
    rows = [*ROWS, *random_rows([1400])]  # Further than the graph passes look.
    expected = reference_outputs(exact, rows)
    bf16_error = relative_error(reference_outputs(rounded, rows), expected)
    assert relative_error(open_rows(fused)(rows), expected) <= bf16_error


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"auto_map": {"AutoConfig": "jinaai/v2-qk-other--it.JinaBertConfig"}}, "v2-qk-other"),
        ({"position_embedding_type": "absolute"}, "position_embedding_type"),
        ({"feed_forward_type": ...}, "feed_forward_type"),
    ],
    ids=range(3),
)
def test_other_jina_berts_are_refused(saved, out, changes, cause):
    as_jina_bert(CASES["gte"].save(saved))
    edit_config(saved, **changes)
    with pytest.raises(AmxError, match=cause):
        amx.export_model(saved, out)


@pytest.mark.parametrize(
    "keys", [{"clf_pooling": "bos", "classifier_pooling": ...}, {"clf_pooling": "late"}], ids=str
)
def test_euroberts_own_names(saved, assert_exports, keys):
    model = load_reference(CASES["eurobert by its first token"].save(saved))
    rename_tensors(saved, {"classifier": "out_proj"})
    edit_config(saved, auto_map={"AutoModel": "modeling_eurobert.EuroBertModel"}, **keys)
    assert_exports(saved, reference_outputs(model, ROWS))


@pytest.mark.parametrize("is_causal", [..., False, True])
def test_gte_qwen2_sees_both_ways_and_closes_its_texts(saved, out, capsys, is_causal):
    make_checkpoint(saved, "qwen2", "causal", is_causal=is_causal is True)
    declare_mean_pooling(saved)
    rows = [[*token_ids(["the", " movie", " was", " good"]), 0]]
    expected = reference_means(load_reference(saved), rows)
    as_gte_qwen2(saved, is_causal=is_causal)
    embedder = amx.Embedder(amx.export_model(saved, out, fuse=False))
    assert relative_error(embedder.encode(["the movie was good"]), expected) < FP32_TOLERANCE
    assert "tokenizer" not in capsys.readouterr().err


def test_electras_discriminator_with_only_a_vocabulary(saved, tmp_path, out, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(make_bert(tmp_path / "bert"))
    trunk = load_reference(CASES["electra"].save(tmp_path / "trunk", "none"))
    model = transformers.ElectraForPreTraining(trunk.config).eval()
    model.electra = trunk
    model.save_pretrained(saved)
    (saved / "vocab.txt").write_text("\n".join(sorted(tokenizer.vocab, key=tokenizer.vocab.get)))

    embedder = amx.Embedder(amx.export_model(saved, out, task="embed", fuse=False))
    states = trunk(**tokenizer("The movie, GOOD", return_tensors="pt")).last_hidden_state
    expected = torch.nn.functional.normalize(states.mean(1)).detach().numpy()
    assert relative_error(embedder.encode(["The movie, GOOD"]), expected) < FP32_TOLERANCE
    assert "no use for" not in capsys.readouterr().err
