"""Small checkpoints that declare more than weights, saved by the library that would load them."""

import string
from pathlib import Path

import sentence_transformers as st
import torch
import transformers
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from tests.support.checkpoints import AWKWARD, WORDS, make_checkpoint

HIDDEN = AWKWARD["hidden_size"]

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_' + 'start|>' + message.role }}\n"
    "{% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PAIR_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n"
    "{% endfor %}<|im_end|>good?"
)
TEXTS = ["the movie was good", "Bad", "Café 語 😀, neutral", "yes the movie was bad " * 30 + "no"]
CONVERSATION = [
    {"role": "user", "content": " the movie? "},
    {"role": "assistant", "content": "was good"},
]


def make_decoder(folder, head="none", chat_template=None, **options):
    make_checkpoint(folder, head=head, dtype=torch.float32, **options)
    if chat_template:
        Path(folder, "chat_template.jinja").write_text(chat_template)
    return Path(folder)


def make_bert(folder, head="none", **options):
    """With an uncased WordPiece tokenizer."""
    make_checkpoint(folder, "bert", head, dtype=torch.float32, **options)
    characters = string.ascii_lowercase + string.digits + string.punctuation
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.lower().split(), *characters]
    pieces += [f"##{character}" for character in characters]
    transformers.BertTokenizer({piece: id for id, piece in enumerate(pieces)}).save_pretrained(
        folder
    )
    return Path(folder)


def save_embedder(folder, base, pooling="mean", steps=(), transformer=None, **options):
    """Returns the model as sentence-transformers loads it from `folder`."""
    torch.manual_seed(0)
    modules = [
        Transformer(str(base), **transformer or {}),
        Pooling(HIDDEN, pooling, options.pop("include_prompt", True)),
        *steps,
    ]
    for step in steps:
        for parameter in step.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
    st.SentenceTransformer(modules=modules, **options).save(str(folder), create_model_card=False)
    return st.SentenceTransformer(str(folder))


def save_cross_encoder(folder, base=None, **options):
    model = st.CrossEncoder(base and str(base), **options)
    model.save(str(folder), create_model_card=False)
    return st.CrossEncoder(str(folder))
