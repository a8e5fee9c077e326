#!/usr/bin/env bash
# Installs a wheel or a git URL into a clean environment, as users do, and classifies a text.
set -euo pipefail
source=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python3 -m venv env
env/bin/pip install --quiet --no-compile "$source"
env/bin/python - <<'END'
from importlib.metadata import files
from importlib.util import find_spec

assert not find_spec("torch"), "torch came too"
notices = {file.parent.name for file in files("onnxruntime-ep-amx") if "licenses" in file.parts}
assert notices >= {"highway", "onnxruntime", "pybind11"}, f"it has only the licences of {notices}"
END
env/bin/ort-amx export HuggingFaceTB/SmolLM2-135M-Instruct -o model \
  --label "bad= negative" --label "good= positive" --template $'Review: {text}\nSentiment:'
env/bin/ort-amx classify model "A wonderful film, I loved it." | grep good
