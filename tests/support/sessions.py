"""Raw ONNX Runtime sessions on an exported folder."""

import onnxruntime as ort

from onnxruntime_ep_amx.stored.folder import MODEL_FILE, read_manifest


def open_raw(folder, threads=1):
    """A function from a session's inputs to its one output."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if read_manifest(folder).fused:
        from onnxruntime_ep_amx.running.runtime import get_library_path

        options.register_custom_ops_library(get_library_path())
    session = ort.InferenceSession(folder / MODEL_FILE, options)
    return lambda inputs: session.run(None, inputs)[0]
