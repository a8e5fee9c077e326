"""Run in Optimum's environment: exports tiny models, and calls the named with and without us."""

import logging
import pickle
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import onnxruntime_ep_amx as amx
from bench.integration import tower_models as models
from tests.support.images import picture, randomize

# No size is a multiple of a tile.
SIZES = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
}
TEXTS = ["Ada Lovelace met Charles Babbage in London in June 1833.", "Ada", "Ada Lovelace wrote."]
PICTURES = [picture(131, 77), picture(30, 91)]

results, programs = {name: [] for name in sys.argv[1:]}, {}
for name, span_mode in {"gliner": "markerV0", "gliner-by-token": "token_level"}.items():
    if name in results:
        models.export_gliner(Path(name), SIZES, randomize, hidden_size=40, span_mode=span_mode)
        programs[name] = partial(models.open_gliner, Path(name), 1)
for family in ("clip", "siglip"):
    vision = SIZES | {"image_size": 40, "patch_size": 8}
    models.export_random(folder := Path(family), family, SIZES, vision, randomize)
    programs[family] = partial(models.open_optimum, folder, 1)
    for tower in ("text", "vision"):
        programs[f"{family}/{tower}"] = partial(models.open_fastembed, folder, 1, tower)

warnings = logging.FileHandler("warnings.txt")
warnings.setLevel(logging.WARNING)
logging.getLogger("onnxruntime_ep_amx").addHandler(warnings)
for name, pair in results.items():
    for context in (nullcontext, amx.accelerate):
        with context():
            pair.append(programs[name]()(TEXTS, PICTURES))
Path("results.pickle").write_bytes(pickle.dumps(results))
