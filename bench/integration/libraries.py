"""MiniLM in a local folder, for the libraries that would each fetch a copy of their own."""

import os
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GRAPH = ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
TOKENIZER_AND_CONFIG = (
    "config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
)
MODULES = ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json")


def lay_out_minilm(folder: Path) -> Path:
    """As sentence-transformers lays it out, with all that fastembed and Chroma need in onnx/."""
    for name in ("onnx", "1_Pooling"):
        (folder / name).mkdir(parents=True)
    for name in (*TOKENIZER_AND_CONFIG, *MODULES):
        shutil.copy(hf_hub_download(MINILM, name), folder / name)
    for name in TOKENIZER_AND_CONFIG:
        shutil.copy(folder / name, folder / "onnx")
    (folder / "onnx" / "model.onnx").symlink_to(hf_hub_download(*GRAPH))
    return folder


def point_chroma_at(folder: Path) -> Any:
    """The class of Chroma's default embedder, which then cannot download or report anything."""
    os.environ["ANONYMIZED_TELEMETRY"] = "False"
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    ONNXMiniLM_L6_V2.DOWNLOAD_PATH = folder
    del ONNXMiniLM_L6_V2._download
    return ONNXMiniLM_L6_V2
