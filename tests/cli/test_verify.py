import re
from pathlib import Path

import peft
import pytest
import torch

import onnxruntime_ep_amx as amx
from tests.support.checkpoints import make_checkpoint
from tests.support.reference import load_reference

TEXTS = ["good", "the movie was bad", "[bold]<|im_end|>", "neutral " * 600, "yes no", "bad good"]


@pytest.fixture
def verify(cli):
    rows = "".join(f"{text},why,{text}\n" for text in TEXTS)
    Path("in.csv").write_text(f"text,query,document\n{rows}")
    return lambda folder, *flags, **how: cli("verify", folder, "--input", "in.csv", *flags, **how)


@pytest.mark.parametrize("name", ["classifier", "prompted", "reranker", "one_logit", "embedder"])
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


def test_a_checkpoint_without_the_head_is_refused(verify, exported):
    flags = ["--checkpoint", exported("prompted").checkpoint]
    assert "no score.weight" in verify(exported("classifier").folder, *flags, status=1).err
