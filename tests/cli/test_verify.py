import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
from sentence_transformers.base.modules import Dense
from tokenizers import Tokenizer

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.stored.folder import MANIFEST_KEY, read_config
from tests.support.checkpoints import edit_config, edit_tensors, make_checkpoint, pickle_weights
from tests.support.declaring import (
    CHAT_TEMPLATE,
    CONVERSATION,
    PAIR_TEMPLATE,
    make_bert,
    make_decoder,
    save_cross_encoder,
    save_embedder,
)
from tests.support.families import CASES, as_gte_qwen2, as_new_gte
from tests.support.folders import RECIPES
from tests.support.hybrids import make_hybrid
from tests.support.reference import load_reference
from tests.support.static import TABLE, save_model2vec

TEXTS = [
    "good",
    "the movie was bad",
    "[bold]<|im_end|",
    "neutral " * 1100 + "no",
    "yes no",
    "bad good",
]


EXACT = ("--tolerance", 2e-5)
PROMPTS = {"prompts": {"query": "Query: ", "other": "Review "}, "default_prompt_name": "other"}


@pytest.fixture
def verify(cli):
    rows = "".join(f"{text},why,{text}\n" for text in TEXTS)
    Path("in.csv").write_text(f"text,query,document\n{rows}")
    return lambda folder, *flags, **how: cli("verify", folder, "--input", "in.csv", *flags, **how)


@pytest.mark.parametrize("name", RECIPES)
def test_an_fp32_export_agrees_to_rounding(verify, exported, name):
    report = verify(exported(name, fuse=False).folder, "--tolerance", 1e-5).out
    assert re.search(r"Rows compared: +6 \(1 truncated\)", report)
    assert re.search(r"Speed-up: +\d", report)
    assert "Tokenized differently" not in report


def test_a_fused_export_passes_by_default_but_is_not_exact(verify, exported):
    folder = exported("classifier").folder
    assert "within the tolerance" in verify(folder).out
    assert "past the tolerance" in verify(folder, "--tolerance", 0, status=1).err


def test_another_checkpoint_fails_and_the_worst_row_is_first(verify, exported):
    folder, other = exported("classifier").folder, make_checkpoint("other", seed=1)
    report = verify(folder, "--checkpoint", other, status=1).out
    ours = amx.Classifier(folder).predict(TEXTS)
    theirs = amx.Classifier(amx.export_model(other, "out")).predict(TEXTS)
    pairs = list(zip(ours, theirs, strict=True))
    gaps = [max(abs(a.scores[name] - b.scores[name]) for name in a.scores) for a, b in pairs]
    assert f"({sum(a.label != b.label for a, b in pairs)} differ)" in report
    assert re.search(rf"text *\n{gaps.index(max(gaps)) + 1} ", report)


def test_accuracy_is_over_rows_spread_through_the_file(verify, exported):
    folder = exported("classifier", fuse=False).folder
    (right,) = amx.Classifier(folder).predict(["good"])
    wrong = min(right.scores, key=right.scores.get)
    labels = [right.label.upper()] * 30 + [wrong] * 10
    Path("in.csv").write_text("text,truth\n" + "".join(f"good,{label}\n" for label in labels))
    report = verify(folder, "--label-column", "truth", "--rows", 4).out
    assert "75.00% exported, 75.00% original" in report
    assert "has the label 'good'" in verify(folder, "--label-column", "text", status=1).err


def test_an_adapter_is_compared_with_what_peft_makes_of_it(verify, exported):
    torch.manual_seed(0)
    settings = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    base = load_reference(exported("classifier").checkpoint)
    peft.get_peft_model(base, settings).save_pretrained("adapter")
    verify(amx.export_model("adapter", "out", fuse=False), "--tolerance", 1e-5)


def test_pickled_weights_of_a_model_and_its_modules(verify):
    save_embedder("saved", make_bert("base"), steps=[Dense(72, 20)])
    pickle_weights("saved")
    verify(amx.export_model("saved", "out", fuse=False), *EXACT)


def test_a_checkpoints_own_code_counts_where_transformers_has_a_copy(verify):
    as_new_gte(CASES["gte"].save("saved"), "NewForSequenceClassification")
    verify(amx.export_model("saved", "out", fuse=False), *EXACT)
    edit_config("saved", model_type="bert", auto_map={"AutoConfig": "own.JinaBertConfig"})
    assert "Only its own code runs it" in verify("out", status=1).err


def test_gte_qwen2_is_compared_as_its_own_code_runs_it(verify):
    as_gte_qwen2(make_checkpoint("saved", "qwen2", "none"))
    verify(amx.export_model("saved", "out", task="embed", fuse=False), *EXACT)


@pytest.mark.parametrize(
    ("cut_at", "options"),
    [(None, {}), (33, {}), (None, {"max_tokens": 9, "template": "No {text}"})],
)
def test_a_static_model(verify, cut_at, options):
    saved = save_model2vec(Path("saved"), cut_at=cut_at)
    report = verify(amx.export_model(saved, "out", **options), *EXACT).out
    assert "Tokenized differently" not in report
    save_model2vec(Path("other"), embeddings=TABLE[::-1].copy())
    verify("out", "--checkpoint", "other", status=1)


def test_an_adapter_that_the_checkpoint_holds(cli, verify):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    base = load_reference(CASES["jina_v3"].save("saved", "none"))
    peft.get_peft_model(base, settings).save_pretrained("saved/separation")
    cli("export", "saved", "-o", "out", "--task", "embed", "--adapter", "separation", "--no-fuse")
    verify("out", *EXACT)


def test_a_checkpoint_without_the_head_is_refused(verify, exported):
    flags = ["--checkpoint", exported("prompted").checkpoint]
    assert "no score.weight" in verify(exported("classifier").folder, *flags, status=1).err


def plant(folder, **faults):
    """As if the export had misread its checkpoint."""
    edit_config(folder, **{MANIFEST_KEY: read_config(folder)[MANIFEST_KEY] | faults})


@pytest.mark.parametrize(
    ("fault", "token"),
    [
        ({"default_prompt_name": None}, 2),
        ({"default_prompt_name": "query"}, 2),
        ({"truncation_side": "left"}, 2),
        ({"max_tokens": 31}, 31),
    ],
    ids=str,
)
def test_a_wrong_prompt_or_cut_fails_whatever_the_tolerance(verify, fault, token):
    save_embedder("saved", make_bert("base"), transformer={"max_seq_length": 32}, **PROMPTS)
    folder = amx.export_model("saved", "out", fuse=False)
    assert re.search("Reference: +SentenceTransformer", verify(folder, *EXACT).out)
    plant(folder, **fault)
    result = verify(folder, "--tolerance", 99, status=1)
    assert f"first differ at token {token}:" in result.out and "token ids differ" in result.err


@pytest.mark.parametrize("named", ["RobertaTokenizer", "XLMRobertaTokenizerFast"])
@pytest.mark.parametrize("embeds", [False, True])
def test_the_reference_takes_the_stored_tokenizer_whatever_class_is_named(verify, named, embeds):
    checkpoint = make_bert("base", "score")
    if embeds:
        save_embedder(checkpoint := Path("saved"), "base")
    edit_config(checkpoint, "tokenizer_config.json", tokenizer_class=named)
    folder = amx.export_model(checkpoint, "out", fuse=False)
    verify(folder, *EXACT)

    rebuilt = Tokenizer.from_file(str(folder / "tokenizer.json"))
    rebuilt.pre_tokenizer = None
    rebuilt.save(str(folder / "tokenizer.json"))
    assert "token ids differ" in verify(folder, status=1).err


def test_a_folder_that_cuts_short_of_the_checkpoints_length_fails(verify, exported):
    folder = shutil.copytree(exported("classifier", fuse=False).folder, "out")
    plant(folder, format_version=2, max_tokens=512, overrides={"at_most_tokens": 512})
    assert "first differ at token 513:" in verify(folder, status=1).out


def test_the_reference_knows_where_robertas_positions_end(verify):
    checkpoint = make_checkpoint(
        "saved", "roberta", dtype=torch.float32, max_position_embeddings=40
    )
    assert "(1 truncated)" in verify(amx.export_model(checkpoint, "out", fuse=False), *EXACT).out


def test_labels_of_several_tokens_find_room_after_a_long_text(verify, exported):
    options = {"labels": {"a": " unheard", "b": " yes"}, "template": "Review: {text} Sentiment:"}
    folder = amx.export_model(exported("prompted").checkpoint, "out", fuse=False, **options)
    assert "(1 truncated)" in verify(folder, *EXACT).out


def test_a_wrong_pooling_fails(verify):
    save_embedder("saved", make_bert("base"), "cls")
    folder = amx.export_model("saved", "out", fuse=False)
    edit_config("saved", "1_Pooling/config.json", pooling_mode="mean")
    assert "past the tolerance" in verify(folder, status=1).err


def test_a_wrong_score_function_fails(verify, exported):
    folder = shutil.copytree(exported("multi_label", fuse=False).folder, "out")
    plant(folder, score_function="softmax")
    assert "past the tolerance" in verify(folder, status=1).err


@pytest.mark.parametrize("fault", [{"relevance_function": "sigmoid"}, {"token_types": False}])
def test_a_wrong_cross_encoder_fails(verify, fault):
    base = make_bert("base", "score", num_labels=1)
    save_cross_encoder("saved", base, activation_fn=torch.nn.Identity(), max_length=40)
    folder = amx.export_model("saved", "out", fuse=False)
    assert re.search("Reference: +CrossEncoder", verify(folder, *EXACT).out)
    plant(folder, **fault)
    assert "past the tolerance" in verify(folder, status=1).err


@pytest.mark.parametrize("template", [None, "{query} or {document}?"])
def test_a_cross_encoders_chat_template_or_the_users(verify, template):
    save_cross_encoder("saved", make_decoder("base", "causal", PAIR_TEMPLATE), max_length=64)
    verify(amx.export_model("saved", "out", fuse=False, template=template), *EXACT)


@pytest.mark.parametrize(
    "flags", [("--prompt-name", "query"), ("--instruction", "Find reviews")], ids=str
)
@pytest.mark.parametrize("chat_template", [None, CHAT_TEMPLATE], ids=["bare", "chat"])
def test_an_embedders_prompts_reach_the_reference(verify, chat_template, flags):
    base = make_decoder("base", chat_template=chat_template, closing_token=True)
    save_embedder("saved", base, "lasttoken", **PROMPTS)
    verify(amx.export_model("saved", "out", fuse=False, max_tokens=64), *flags, *EXACT)


def test_the_users_choices_reach_the_reference(verify):
    checkpoint = make_decoder("saved", "score")
    edit_tensors(checkpoint, lambda tensors: tensors.update({"score.bias": torch.arange(3.0)}))
    choices = {
        "template": "{instruction}: {text}!",
        "truncation_side": "left",
        "problem_type": "regression",
        "max_tokens": 40,
        "head_bias": True,
    }
    folder = amx.export_model(checkpoint, "out", fuse=False, **choices)
    report = verify(folder, "--instruction", "Be kind", *EXACT).out
    assert all(name in report for name in choices)


def test_conversations_and_texts_that_the_user_formatted(cli):
    folder = amx.export_model(make_decoder("saved", "score", CHAT_TEMPLATE), "out", fuse=False)
    rows = [CONVERSATION, CONVERSATION * 40, "<|im_start|>user\ngood<|im_end|>"]
    Path("in.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    result = cli("verify", folder, "--input", "in.jsonl", status=1)
    assert "row 3 first differ at token 1" in result.out and "--special-tokens" in result.err
    cli("verify", folder, "--input", "in.jsonl", "--special-tokens", *EXACT)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("tied", "vocab_size", "targets", "options"),
    [
        (True, None, ["lm_head"], {"labels": {"no": "no", "yes": "yes"}}),
        (False, 430, ["q_proj"], {"labels": {"no": "no", "yes": "yes"}}),
        (False, None, ["v_proj"], {"task": "embed"}),
    ],
    ids=["tied head", "resized embeddings", "embedder"],
)
def test_a_right_adapter_passes(verify, tied, vocab_size, targets, options):
    torch.manual_seed(0)
    base = load_reference(make_decoder("base", "causal", tie_word_embeddings=tied))
    if vocab_size:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, init_lora_weights=False, target_modules=targets
    )
    peft.get_peft_model(base, settings).save_pretrained(
        "adapter", save_embedding_layers=bool(vocab_size)
    )
    verify(amx.export_model("adapter", "out", fuse=False, **options), *EXACT)


@pytest.mark.parametrize("file", ["model.onnx_data", "model.onnx"])
def test_a_flipped_bit_is_found(verify, exported, file):
    path = Path(shutil.copytree(exported("classifier").folder, "out"), file)
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    assert f"{file} does not match its checksum" in verify("out", status=1).err


@pytest.mark.parametrize("head", ["causal", "score", "tag"])
def test_a_checkpoint_with_a_vision_tower_beside_its_text_model(verify, head):
    verify(amx.export_model(make_hybrid(Path("checkpoint"), "qwen3_5", head), "out"), "--rows", 2)
