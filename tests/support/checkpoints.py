"""Small seeded checkpoints, saved by transformers itself, with a tokenizer that is made here."""

import copy
import functools
import json
import re
from pathlib import Path

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

END_OF_TEXT = "<|endoftext|>"
SPECIAL_TOKENS = [END_OF_TEXT, "<|im_start|>", "<|im_end|>"]  # Ids 0, 1 and 2.
VOCAB_SIZE = 419

# Each of these words is one token, with or without a space before it.
WORDS = "yes no positive negative neutral good bad the movie was Review Sentiment Query Document"

# No size is a multiple of a tile, and a decoder's head_dim is not its hidden size over its heads.
AWKWARD = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 108,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": 2,
}
DECODER = {
    "num_key_value_heads": 2,
    "head_dim": 20,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "pad_token_id": None,
}
ENCODER = {"pad_token_id": 0}

MODEL_CLASSES = {
    "score": transformers.AutoModelForSequenceClassification,
    "causal": transformers.AutoModelForCausalLM,
    "tag": transformers.AutoModelForTokenClassification,
    "span": transformers.AutoModelForQuestionAnswering,
    "masked": transformers.AutoModelForMaskedLM,
    "none": transformers.AutoModel,
}

OUTLIER = 512.0


def make_checkpoint(
    folder,
    family="qwen3",
    head="score",
    *,
    dtype=torch.bfloat16,
    sharded=False,
    outliers=False,
    closing_token=False,
    seed=0,
    **config,
):
    """Save a model and its tokenizer in `folder`, and return that.

    `family` is a model_type, and `head` a key of MODEL_CLASSES. `config` overrides
    AWKWARD. A classifier has three labels unless `num_labels` or `id2label` is given.
    """
    model = make_model(family, head, seed=seed, **config)
    if outliers:
        is_post_norm = hasattr(model.base_model, "embeddings")
        (plant_post_norm_outliers if is_post_norm else plant_outliers)(model.base_model)
    model.to(dtype).save_pretrained(folder, max_shard_size="60KB" if sharded else "50GB")
    make_tokenizer(closing_token).save_pretrained(folder)
    return Path(folder)


def make_tagger(folder, labels, **options):
    """A BERT token classifier. Left as random as the others, it would give all tokens one label."""

    def keep_tokens_apart(tensors):
        for name, tensor in tensors.items():
            if "output.dense" in name or "token_type" in name or name.endswith("bias"):
                tensor *= 0.1

    make_checkpoint(folder, "bert", "tag", id2label=dict(enumerate(labels)), **options)
    edit_tensors(folder, keep_tokens_apart)
    return Path(folder)


def is_decoder(family):
    is_like_llama = hasattr(transformers.CONFIG_MAPPING[family], "num_key_value_heads")
    return is_like_llama and family != "eurobert"


@torch.no_grad()
def make_model(family="qwen3", head="score", *, seed=0, **config):
    if head in ("score", "tag") and not {"num_labels", "id2label"} & config.keys():
        config["id2label"] = {0: "negative", 1: "neutral", 2: "positive"}
    sizes = AWKWARD | (DECODER if is_decoder(family) else ENCODER)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(sizes | config))
    model = MODEL_CLASSES[head].from_config(config).eval()
    # The usual initialisation leaves gains at one, biases at zero and attention nearly uniform,
    # which would hide a mistake in any of them.
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name.lower() and not name.endswith("bias"):
            parameter.add_(0.3 * noise)
        elif name.endswith("A_log"):  # From heads that forget at once to those that hardly do.
            parameter.copy_(torch.linspace(2, -6, len(parameter)))
        elif name.endswith("bias") or re.search("embed|attention_bias", name):
            parameter.copy_(0.5 * noise)
        else:
            parameter.copy_(noise / parameter.shape[1] ** 0.5)
    return model


@torch.no_grad()
def plant_outliers(decoder):
    """Make some channels of every product's input 512 times larger, and what they meet as small.

    The factor is a power of two, so the model computes exactly what it did before.
    """
    config = decoder.config
    for layer in decoder.layers:
        attention, mlp, size = layer.self_attn, layer.mlp, layer.self_attn.head_dim

        layer.input_layernorm.weight[[1, 7, -1]] *= OUTLIER
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
            projection.weight[:, [1, 7, -1]] /= OUTLIER

        # One rotary pair is large in the queries, and another in the keys.
        for channel, factor in ((0, OUTLIER), (2, 1 / OUTLIER)):
            pair = [channel, channel + size // 2]
            if hasattr(attention, "q_norm"):
                attention.q_norm.weight[pair] *= factor
                attention.k_norm.weight[pair] /= factor
            else:
                _scale_head_channels(attention.q_proj, size, pair, factor)
                _scale_head_channels(attention.k_proj, size, pair, 1 / factor)

        _scale_head_channels(attention.v_proj, size, [3], OUTLIER)
        attention.o_proj.weight.view(config.hidden_size, -1, size)[:, :, 3] /= OUTLIER

        layer.post_attention_layernorm.weight[[0, 5, -2]] *= OUTLIER
        for projection in (mlp.gate_proj, mlp.up_proj):
            projection.weight[:, [0, 5, -2]] /= OUTLIER

        mlp.up_proj.weight[[2, 11, -1]] *= OUTLIER
        mlp.down_proj.weight[:, [2, 11, -1]] /= OUTLIER


@torch.no_grad()
def plant_post_norm_outliers(encoder):
    """As above for queries, keys and values. The norms' outliers are in the residual stream too,
    where they change the result, so they are only as large as a trained BERT's."""
    size = encoder.config.hidden_size // encoder.config.num_attention_heads
    for name, module in encoder.named_modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.weight[[1, 7]] *= 16
        elif re.search(r"(query|key|value|intermediate.dense|([qkv]|up|gate)_proj|fc1)$", name):
            module.weight[:, [1, 7]] /= 16
        elif name == "embeddings_project":  # ELECTRA's residual stream starts after it.
            module.weight[:, [1, 7]] /= 16
            module.weight[[1, 7]] *= 16
        if re.search(r"(query|key|[qk]_proj)$", name):
            factor = OUTLIER if re.search("query|q_proj", name) else 1 / OUTLIER
            _scale_head_channels(module, size, [0, size // 2], factor)
            _scale_head_channels(module, size, [2, 2 + size // 2], 1 / factor)
        elif re.search(r"(value|v_proj)$", name):
            _scale_head_channels(module, size, [3], OUTLIER)
        elif re.search(r"(attention.output.dense|o_proj)$", name):
            module.weight[:, 3::size] /= OUTLIER


def _scale_head_channels(projection, head_dim, channels, factor):
    projection.weight.view(-1, head_dim, projection.in_features)[:, channels] *= factor
    if projection.bias is not None:
        projection.bias.view(-1, head_dim)[:, channels] *= factor


def make_tokenizer(closing_token=False):
    """A byte-level BPE like Qwen's. With `closing_token` it appends END_OF_TEXT to every text."""
    tokenizer = Tokenizer.from_str(_trained_tokenizer())
    if closing_token:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"$A {END_OF_TEXT}",
            pair=f"$A $B {END_OF_TEXT}",
            special_tokens=[(END_OF_TEXT, 0)],
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token=END_OF_TEXT,
        model_input_names=["input_ids", "attention_mask"],
    )


def token_ids(words):
    """The id of each of WORDS, with or without its space."""
    tokenizer = Tokenizer.from_str(_trained_tokenizer())
    return [id for word in words for id in tokenizer.encode(word).ids]


@functools.cache
def _trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([f"{word} {word}" for word in WORDS.split()], trainer)
    return tokenizer.to_str()


def declare_mean_pooling(folder):
    """Add the files by which sentence-transformers knows an embedder."""
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
    ]
    Path(folder, "modules.json").write_text(json.dumps(modules))
    Path(folder, "1_Pooling").mkdir()
    pooling = {"embedding_dimension": AWKWARD["hidden_size"], "pooling_mode": "mean"}
    Path(folder, "1_Pooling/config.json").write_text(json.dumps(pooling))


def edit_config(folder, file="config.json", **changes):
    """Set keys of a saved config. The value `...` removes one."""
    path = Path(folder, file)
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


def edit_tensors(folder, edit, file="model.safetensors"):
    """Let `edit` change the dict of a saved model's tensors."""
    path = Path(folder, file)
    tensors = safetensors.torch.load(path.read_bytes())
    edit(tensors)
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})


def pickle_weights(folder, as_zip=True):
    """Replace all safetensors in a folder with what transformers 4 and PEFT saved before them."""

    def renamed(name):
        return re.sub("^model", "pytorch_model", name).replace(".safetensors", ".bin")

    for file in list(Path(folder).rglob("*.safetensors*")):
        target = file.with_name(renamed(file.name))
        if file.suffix == ".json":
            shards = json.loads(file.read_text())["weight_map"]
            target.write_text(
                json.dumps({"weight_map": {k: renamed(v) for k, v in shards.items()}})
            )
        else:
            state = safetensors.torch.load(file.read_bytes())
            torch.save(state, target, _use_new_zipfile_serialization=as_zip)
        file.unlink()
