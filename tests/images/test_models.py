"""ViT and DINOv2 against transformers in fp32, from the image to the result."""

import json
import pickle

import numpy as np
import peft
import pytest
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.messages import AmxError
from tests.support.checkpoints import make_checkpoint
from tests.support.images import make_image_checkpoint, picture, randomize
from tests.support.reference import relative_error

# Our kernels round operands to 16 bits, in each of two layers' six GEMMs.
KERNEL_TOLERANCE = 12**0.5 * 2.0**-8
PICTURES = [picture(131, 77), picture(30, 91), picture(56, 40)]


@torch.no_grad()
def outputs(network, folder):
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    return network.eval()(**processor(PICTURES, return_tensors="pt"))


def logits(classifier):
    return np.array([[*each.logits.values()] for each in classifier.predict(PICTURES)])


@pytest.mark.parametrize(
    ("family", "config"),
    [("vit", {"qkv_bias": False}), ("dinov2", {}), ("dinov2", {"use_swiglu_ffn": True})],
)
def test_logits(tmp_path, family, config, capsys):
    source = make_image_checkpoint(tmp_path / "source", family, **config)
    network = transformers.AutoModelForImageClassification.from_pretrained(source)
    expected = outputs(network, source).logits.numpy()
    for fuse, tolerance in (False, 1e-5), (True, KERNEL_TOLERANCE):
        folder = amx.export_model(source, tmp_path / "out", fuse=fuse)
        assert relative_error(logits(amx.ImageClassifier(folder)), expected) < tolerance
    said = capsys.readouterr().err
    assert "no use for" not in said and "left to ONNX Runtime in" not in said


def test_scores_and_labels(vit, classifier):
    network = transformers.AutoModelForImageClassification.from_pretrained(vit)
    expected = outputs(network, vit).logits.softmax(1).numpy()
    assert classifier.labels == ["crane (0)", "cat", "crane (2)", "=dog"]
    for prediction, scores in zip(classifier.predict(PICTURES), expected, strict=True):
        assert prediction.label == classifier.labels[scores.argmax()]
        assert [*prediction.scores.values()] == pytest.approx(scores, abs=KERNEL_TOLERANCE)


@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_vectors(family, request):
    source = request.getfixturevalue(family)
    expected = outputs(transformers.AutoModel.from_pretrained(source), source).last_hidden_state
    embedder = pickle.loads(pickle.dumps(amx.ImageEmbedder(source)))
    vectors = embedder.encode(PICTURES, normalize=False)
    assert relative_error(vectors, expected[:, 0].numpy()) < KERNEL_TOLERANCE
    assert np.linalg.norm(embedder.encode(PICTURES), axis=1) == pytest.approx(1)
    assert embedder.encode([]).shape == (0, 72)


def test_an_adapter(vit, tmp_path, cli):
    network = transformers.AutoModelForImageClassification.from_pretrained(vit)
    config = peft.LoraConfig(target_modules=["q_proj", "fc2"], modules_to_save=["classifier"])
    adapted = peft.get_peft_model(network, config)
    for name, module in adapted.named_modules():
        if name.endswith(("lora_B", "modules_to_save")):
            randomize(module)
    adapted.save_pretrained(tmp_path / "adapter")
    actual = logits(amx.ImageClassifier(tmp_path / "adapter"))
    assert relative_error(actual, outputs(adapted, vit).logits.numpy()) < KERNEL_TOLERANCE
    PICTURES[0].save("a.png")
    cli("verify", "adapter", "--input", "a.png")


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 35, "feature_extractor_type": "ViTFeatureExtractor", "do_normalize": False},
        {"size": [42, 35], "image_processor_type": "ViTImageProcessorFast", "resample": 1},
        {"size": 40, "crop_size": 35, "image_processor_type": "DeiTImageProcessor"},
        {"size": 28, "crop_size": 35, "image_processor_type": "CLIPImageProcessor"},
        {
            "do_resize": False,
            "crop_size": 42,
            "do_rescale": False,
            "image_mean": 9,
            "image_std": 50,
        },
    ],
)
def test_the_pixels_are_those_of_the_checkpoints_processor(tmp_path, settings):
    source = make_image_checkpoint(
        tmp_path / "source", "dinov2", head=False, processor=settings, num_hidden_layers=1
    )
    task = amx.ImageEmbedder(amx.export_model(source, tmp_path / "out", fuse=False))._task
    pixels = task.model.feed(task.encode(zip(PICTURES), task.OPTIONS()))["pixel_values"]
    processor = AutoImageProcessor.from_pretrained(source, backend="pil")
    np.testing.assert_allclose(pixels, processor(PICTURES)["pixel_values"], atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "has no preprocessor_config.json"),
        ({}, "makes images of 224x224 pixels, and the model takes 56x40"),
        ({"size": {"shortest_edge": 40}}, "to one height and width"),
        ({"size": {"longest_edge": 40}}, "size = .* is not supported"),
        ({"size": [40, 56], "image_std": 0}, "image_std = 0"),
        ({"do_pad": True}, "do_pad = True"),
        ({"image_processor_type": "ConvNextImageProcessor"}, "ConvNextImageProcessor in"),
    ],
)
def test_other_preprocessing_is_refused_by_name(tmp_path, settings, message):
    file = make_image_checkpoint(tmp_path / "source", "vit") / "preprocessor_config.json"
    file.unlink() if settings is None else file.write_text(json.dumps(settings))
    with pytest.raises(AmxError, match=message):
        amx.export_model(file.parent, tmp_path / "out")


def test_a_model_of_another_kind_is_refused(vit, dinov2, tmp_path):
    with pytest.raises(AmxError, match="takes images: use ImageClassifier"):
        amx.Classifier(vit)
    with pytest.raises(AmxError, match="takes texts"):
        amx.ImageEmbedder(make_checkpoint(tmp_path, "bert", "none"))
    with pytest.raises(AmxError, match="no classification head"):
        amx.ImageClassifier(dinov2)
    with pytest.raises(AmxError, match="routes take texts"):
        amx.create_app(vit)
