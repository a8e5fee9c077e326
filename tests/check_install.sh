#!/usr/bin/env bash
# Installs the last commit as users do, from a wheel and from a git URL, and classifies a text.
set -euo pipefail
repository=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$repository" clone
python3 -m pip wheel --quiet --no-deps --wheel-dir wheels ./clone
rm -rf clone

for source in wheels/*.whl "git+file://$repository"; do
  python3 -m venv --clear env
  env/bin/pip install --quiet "$source"
  env/bin/python -c "import importlib.util as u; assert not u.find_spec('torch'), 'torch came too'"
  env/bin/ort-amx export HuggingFaceTB/SmolLM2-135M-Instruct -o model \
    --label "bad= negative" --label "good= positive" --template $'Review: {text}\nSentiment:'
  env/bin/ort-amx classify model "A wonderful film, I loved it." | grep good
done
