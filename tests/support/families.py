"""The table of families that the tests run: a small, odd-sized config for each, and variants."""

from typing import NamedTuple

from tests.support.checkpoints import END_OF_TEXT, edit_config, edit_tensors, make_checkpoint

WINDOW = 21  # Shorter than most rows in the tests, and no multiple of a block of keys.
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
GEMMA = {
    "num_hidden_layers": 3,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 3,
    "query_pre_attn_scalar": 29,
}
MODERNBERT = {"num_hidden_layers": 4, "local_attention": 2 * WINDOW}
EUROBERT = {"num_key_value_heads": 2, "head_dim": 20, "mask_token_id": 1}
DEBERTA_V3 = {
    "relative_attention": True,
    "pos_att_type": "p2c|c2p",
    "position_buckets": 16,
    "max_relative_positions": 100,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "position_biased_input": False,
}


class Case(NamedTuple):
    family: str  # The model_type.
    config: dict = {}  # noqa: RUF012

    def save(self, folder, head="score", **options):
        return make_checkpoint(folder, self.family, head, **self.config | options)


def rename_tensors(folder, names):
    """Replace each of these parts in every tensor's name, in their order."""

    def rename(tensors):
        for old, new in names.items():
            for name in list(tensors):
                tensors[name.replace(old, new)] = tensors.pop(name)

    edit_tensors(folder, rename)


def as_new_gte(folder, *classes, factor=8.0):
    """Give a saved GTE the layout in which most are published, with a rope_theta of 20,000."""
    rename_tensors(folder, {"gte.": "new."})
    code = {"AutoConfig": "Alibaba-NLP/new-impl--configuration.NewConfig"}
    edit_config(folder, model_type="new", architectures=classes, auto_map=code)
    edit_config(folder, position_embedding_type="rope", layer_norm_type="layer_norm", pack_qkv=True)
    scaling = factor and {"type": "ntk", "factor": factor}
    edit_config(folder, rope_parameters=..., rope_theta=20_000, rope_scaling=scaling)


def as_gte_qwen2(folder, **config):
    """Name the code of gte-Qwen2 in a saved Qwen2 and its tokenizer."""
    edit_config(folder, auto_map={"AutoModel": "modeling_qwen.Qwen2Model"}, **config)
    classes = ["tokenization_qwen.Qwen2Tokenizer", "tokenization_qwen.Qwen2TokenizerFast"]
    own = {"auto_map": {"AutoTokenizer": classes}, "tokenizer_class": "Qwen2Tokenizer"}
    edit_config(folder, "tokenizer_config.json", add_eos_token=True, eos_token=END_OF_TEXT, **own)


# Every test of a family runs on these.
FAMILIES = {
    "bert": Case("bert"),
    "roberta": Case("roberta", {"type_vocab_size": 1, "pad_token_id": 1}),
    "distilbert": Case("distilbert", {"hidden_dim": 108}),
    "mpnet": Case("mpnet", {"pad_token_id": 1}),
    "modernbert": Case("modernbert", MODERNBERT),
    "deberta-v3": Case("deberta-v2", DEBERTA_V3),
    "nomic_bert": Case("nomic_bert"),
    "gte": Case("gte", {"type_vocab_size": 2}),
    "jina_v3": Case("jina_embeddings_v3"),
    "eurobert": Case("eurobert", EUROBERT),
    "electra": Case("electra", {"embedding_size": 44}),
    "gemma3": Case("gemma3_text", GEMMA),
    "embeddinggemma": Case("gemma3_text", GEMMA | {"use_bidirectional_attention": True}),
    "llama, bidirectional": Case("llama", {"is_causal": False, "mlp_bias": True}),
    "mistral": Case("mistral", {"sliding_window": WINDOW}),
    "qwen2 with a window": Case("qwen2", QWEN_WINDOW),
    "qwen3 with yarn": Case("qwen3", {"rope_parameters": YARN}),
}

# Settings that change the result, each run as a sequence classifier.
VARIANTS = {
    "bert with relu": Case("bert", {"hidden_act": "relu", "layer_norm_eps": 0.1}),
    "bert with odd heads": Case(
        "bert", {"hidden_size": 39, "num_attention_heads": 3, "hidden_act": "gelu_new"}
    ),
    "xlm-roberta": Case("xlm-roberta", {"type_vocab_size": 1, "pad_token_id": 1}),
    "camembert": Case("camembert", {"pad_token_id": 0}),
    "distilbert with relu": Case("distilbert", {"hidden_dim": 50, "activation": "relu"}),
    "modernbert with a mean and biases": Case(
        "modernbert",
        MODERNBERT
        | dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
        | {
            "classifier_pooling": "mean",
            "classifier_activation": "silu",
            "global_attn_every_n_layers": 2,
        },
    ),
    "deberta-v2 with its own projections": Case(
        "deberta-v2",
        {
            "relative_attention": True,
            "pos_att_type": ["c2p", "p2c"],
            "max_relative_positions": 40,
            "type_vocab_size": 2,
        },
    ),
    "deberta-v2 with one term": Case(
        "deberta-v2", DEBERTA_V3 | {"pos_att_type": "p2c", "position_buckets": 15}
    ),
    "deberta-v2 with no term": Case("deberta-v2", {"pooler_hidden_act": "tanh"}),
    "gte without token types": Case("gte", {"type_vocab_size": 0}),
    "eurobert by its first token": Case("eurobert", EUROBERT | {"classifier_pooling": "bos"}),
    "eurobert with a mean and biases": Case(
        "eurobert",
        EUROBERT | {"classifier_pooling": "mean", "attention_bias": True, "mlp_bias": True},
    ),
    "electra with wide embeddings": Case("electra", {"embedding_size": 72, "hidden_act": "relu"}),
    "gemma3 with scaled rope": Case(
        "gemma3_text",
        GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "attention_bias": True},
    ),
    "qwen3, bidirectional in a window": Case("qwen3", QWEN_WINDOW | {"is_causal": False}),
    "llama with a tuned yarn": Case(
        "llama",
        {
            "rope_parameters": YARN
            | {
                "beta_fast": 8,
                "beta_slow": 2,
                "truncate": False,
                "mscale": 2.0,
                "mscale_all_dim": 0.5,
            }
        },
    ),
    "llama with gelu": Case(
        "llama", {"hidden_act": "gelu", "rope_parameters": YARN | {"attention_factor": 0.8}}
    ),
}

CASES = FAMILIES | VARIANTS
# transformers has no token classifier for Gemma 3.
TAGGERS = [name for name, case in FAMILIES.items() if case.family != "gemma3_text"]
# Each case as a classifier, and each way to leave the layers on encoders and on a decoder.
FUSED = [
    *((case, "classify") for case in CASES),
    *((case, "embed") for case in ("bert", "mpnet", "modernbert", "nomic_bert", "embeddinggemma")),
    *((case, "tag") for case in ("bert", "modernbert", "deberta-v3", "qwen2 with a window")),
]
