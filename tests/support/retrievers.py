"""Small sparse and multi-vector checkpoints, in each layout that sentence-transformers reads."""

import json
import string
from pathlib import Path

import sentence_transformers as st
import torch
import transformers
from sentence_transformers.base.modules import Dense, Normalize, Router, Transformer
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from sentence_transformers.sparse_encoder.modules import SparseStaticEmbedding, SpladePooling

from tests.support.checkpoints import WORDS, edit_config, edit_tensors, make_model
from tests.support.declaring import HIDDEN

SETTINGS = "config_sentence_transformers.json"
WIDTH = 24
TEXTS = [
    "the movie was good",
    "Bad!",
    "yes, no; (neutral) 語",
    "",
    "the movie, bad " * 25 + "no",
]

_CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation
PIECES = [
    *("[PAD]", "[unused0]", "[unused1]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *WORDS.lower().split(),
    *_CHARACTERS,
    *(f"##{character}" for character in _CHARACTERS),
]


def make_encoder(folder, family="bert", head="none", added=(), **config):
    """Every id has a token, and no size is a multiple of a tile."""
    tokenizer = transformers.BertTokenizer({piece: id for id, piece in enumerate(PIECES)})
    tokenizer.add_tokens(list(added))
    tokenizer.model_max_length = 64
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)
    make_model(family, head, vocab_size=len(tokenizer), **config).save_pretrained(folder)
    return Path(folder)


def saved(kind, folder, modules, **options):
    kind(modules=modules, device="cpu", **options).save(str(folder), create_model_card=False)
    return Path(folder)


def splade_modules(base, *pooling, **transformer):
    masked = Transformer(str(base), transformer_task="fill-mask", **transformer)
    return [masked, SpladePooling(*pooling)]


def save_routed(folder, base, **options):
    """Its queries are looked up in a table."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, model_max_length=30)
    weights = torch.rand(len(tokenizer), generator=torch.Generator().manual_seed(0))
    table = SparseStaticEmbedding(tokenizer, weights)
    router = Router.for_query_document([table], splade_modules(base), **options)
    return saved(st.SparseEncoder, folder, [router], prompts={"query": "query "})


def projection(inputs=HIDDEN, outputs=WIDTH, **options):
    torch.manual_seed(outputs)
    usual = {"bias": False, "activation_function": None, "module_input_name": "token_embeddings"}
    return Dense(inputs, outputs, **usual | options)


def save_multi_vector(folder, base, steps=None, options=None, **transformer):
    usual = [projection(), MultiVectorMask(list(",;")), Normalize("token_embeddings")]
    modules = [Transformer(str(base), **transformer), *(steps or usual)]
    options = {"prompts": {"query": "query ", "document": "document "}} | (options or {})
    return saved(st.MultiVectorEncoder, folder, modules, **options)


def save_pylate(folder, base, **settings):
    saved(st.SentenceTransformer, folder, [Transformer(str(base)), projection()])
    edit_config(folder, "1_Dense/config.json", module_input_name=..., module_output_name=...)
    first, dense = json.loads((folder / "modules.json").read_text())
    modules = [first, dense | {"type": "pylate.models.Dense.Dense"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / SETTINGS).write_text(json.dumps(settings))
    return folder


def save_stanford(folder, **metadata):
    def add_projection(tensors):
        for name in list(tensors):
            tensors[f"bert.{name}"] = tensors.pop(name)
        tensors["linear.weight"] = projection().linear.weight.data

    make_encoder(folder)
    edit_tensors(folder, add_projection)
    edit_config(folder, architectures=["HF_ColBERT"])
    if metadata:
        (folder / "artifact.metadata").write_text(json.dumps(metadata))
    return folder
