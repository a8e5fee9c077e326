import json

import pytest
import torch

from tests.support import optimum_env
from tests.support.checkpoints import edit_config
from tests.support.families import CASES, Case

TASKS = {
    "score": "text-classification",
    "none": "feature-extraction",
    "tag": "token-classification",
    "causal": "text-generation-with-past",
}
WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
# transformers 4 does not know version 5's place for theta.
OLD_THETA = {"rope_theta": 1e6}


def decoder(family, **config):
    return Case(family, {"pad_token_id": 0} | config)


# The checkpoint, its head, what to add to its config, and arguments for Optimum.
OPTIMUM_JOBS = {
    "qwen3": (decoder("qwen3"), "score", OLD_THETA, []),
    "qwen2": (decoder("qwen2", **WINDOW), "score", OLD_THETA, []),
    "llama": (decoder("llama", hidden_act="gelu"), "score", OLD_THETA, []),
    "features": (decoder("qwen3"), "none", OLD_THETA, []),
    "new config": (decoder("llama"), "score", {}, []),
    "with past": (decoder("llama", num_hidden_layers=1), "causal", OLD_THETA, []),
    "bert": (CASES["bert"], "score", {}, []),
    "distilbert": (CASES["distilbert"], "tag", {}, ["--optimize", "O2"]),
    "modernbert": (CASES["modernbert"], "score", {}, ["--optimize", "O2"]),
    "deberta-v3": (CASES["deberta-v3"], "score", {}, []),
}

# What `optimum-cli` runs, once for each list of arguments, without importing it anew.
OPTIMUM_CLI = """
import json, sys
from optimum.commands.optimum_cli import main
for arguments in json.loads(sys.argv[1]):
    sys.argv = ["optimum-cli", "export", "onnx", *arguments]
    main()
"""


@pytest.fixture(scope="session")
def optimum(tmp_path_factory):
    """For each of OPTIMUM_JOBS, a folder with the `checkpoint` and Optimum's `graph` of it."""
    root, jobs = tmp_path_factory.mktemp("optimum"), []
    for name, (case, head, config, arguments) in OPTIMUM_JOBS.items():
        folder = case.save(root / name / "checkpoint", head, dtype=torch.float32)
        edit_config(folder, **config)
        edit_config(folder, "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
        graph = root / name / "graph"
        jobs.append(["--model", str(folder), "--task", TASKS[head], *arguments, str(graph)])
    optimum_env.run_python("-c", OPTIMUM_CLI, json.dumps(jobs))
    return root
