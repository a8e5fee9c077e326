"""Small checkpoints of the families that have recurrent mixers among their layers."""

import copy

import torch
import transformers

from tests.support.checkpoints import OUTLIER, make_model, make_tokenizer

QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 70,
}
# By model_type. As in the published shapes, LFM2's last layer has no attention, and Qwen3.5's has.
HYBRIDS = {
    "lfm2": {"num_hidden_layers": 4, "full_attn_idxs": [1], "block_multiple_of": 10},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5": QWEN3_5,
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
WITH_VISION = {
    "causal": transformers.AutoModelForImageTextToText,
    "score": transformers.AutoModelForSequenceClassification,
    "tag": transformers.AutoModelForTokenClassification,
    "none": transformers.AutoModel,
}


def make_hybrid(folder, family, head="causal", outliers=True, **config):
    """`qwen3_5` has the published layout, with a vision tower beside the text's."""
    config = HYBRIDS[family] | config
    if family == "qwen3_5":
        model = _with_vision(make_model("qwen3_5_text", "none", **config), head)
    else:
        model = make_model(family, head, **config)
    if outliers:
        _plant_outliers(model.get_decoder(), gain_offset=0 if family == "lfm2" else 1)
    model.to(torch.bfloat16).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def _with_vision(text_model, head):
    torch.manual_seed(0)
    config = transformers.Qwen3_5Config(
        text_config=copy.deepcopy(text_model.config),
        vision_config=VISION | {"out_hidden_size": text_model.config.hidden_size},
        tie_word_embeddings=text_model.config.tie_word_embeddings,
        id2label={0: "negative", 1: "neutral", 2: "positive"},
    )
    model = WITH_VISION[head].from_config(config)
    model.base_model.language_model.load_state_dict(text_model.state_dict())
    return model


@torch.no_grad()
def _plant_outliers(decoder, gain_offset):
    """Some inputs of every projection become 512 times larger, and what they meet as small."""

    def enlarge(norm, channels, readers, offset=gain_offset):
        norm.weight[channels] = (norm.weight[channels] + offset) * OUTLIER - offset
        for weight in readers:
            weight[..., channels] /= OUTLIER

    for layer in decoder.layers:
        mixer, mlp, mixer_norm, mlp_norm = layer.children()
        for norm, part in ((mixer_norm, mixer), (mlp_norm, mlp)):
            linears = {n: m for n, m in part.named_children() if isinstance(m, torch.nn.Linear)}
            (last,) = {"o_proj", "out_proj", "down_proj", "w2"} & linears.keys()
            output = linears.pop(last).weight
            enlarge(norm, [1, 7, -1], [linear.weight for linear in linears.values()])
            if "in_proj_z" in linears:
                enlarge(part.norm, [3], [output.view(len(output), -1, part.head_v_dim)], offset=0)
            elif source := linears.get("in_proj") or linears.get("up_proj") or linears.get("w3"):
                source.weight[-2] *= OUTLIER
                output[:, -2] /= OUTLIER
