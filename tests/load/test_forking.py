"""A child that is forked after a model has run gives the same bits, and exits."""

import os
import shutil
import subprocess
import sys

import pytest

# In a process of its own, as the child must go through the interpreter's whole shutdown.
PROGRAM = """
import os, shutil, signal, sys, threading, time
import numpy as np
import onnxruntime as ort
import onnxruntime_ep_amx as amx

def check_in_child(work):
    time.sleep(0.05)  # Until idle threads sleep.
    if not (child := os.fork()):
        signal.alarm(60)  # Only a child that hangs lives so long.
        sys.exit(not work())
    assert os.waitpid(child, 0)[1] == 0

folder = sys.argv[1]
texts = [f"the movie was {'good ' * count}" for count in range(16)]
"""

CLASSES = """
def threads():
    return len(os.listdir("/proc/self/task"))

def scores():
    return [each.logits for each in classifier.predict(texts)]

classifier = amx.Classifier(folder, threads=3)
expected = scores()
check_in_child(lambda: True)
check_in_child(lambda: scores() == expected and threads() >= 3)

# While another thread runs, and may hold the key-value cache's lock.
def keep_busy():
    while not is_done:
        assert scores() == expected

is_done, busy = False, threading.Thread(target=keep_busy, daemon=True)
busy.start()
for _ in range(3):
    check_in_child(lambda: scores() == expected)
is_done = True
busy.join()

shutil.rmtree(folder)
check_in_child(lambda: scores() == expected)
"""

SESSION = """
options = ort.SessionOptions()
options.intra_op_num_threads = 3
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
session = amx.InferenceSession(f"{folder}/model.onnx", options)
feed = {name: np.ones((4, 64), np.int64) for name in ("input_ids", "attention_mask")}
expected = session.run(None, feed)[0]
check_in_child(lambda: True)
check_in_child(lambda: np.array_equal(session.run(None, feed)[0], expected))
"""


@pytest.mark.parametrize("use", [CLASSES, SESSION], ids=["classes", "session"])
def test_a_forked_child_works_and_exits(exported, tmp_path, use):
    folder = shutil.copytree(exported("prompted").folder, tmp_path / "model")
    # With this set, tokenizers leaves its threads on in a child.
    environment = os.environ | {"TOKENIZERS_PARALLELISM": "true"}
    subprocess.run([sys.executable, "-c", PROGRAM + use, folder], env=environment, check=True)
