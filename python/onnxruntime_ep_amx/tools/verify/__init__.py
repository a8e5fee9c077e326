"""`ort-amx verify`: an exported model against its checkpoint, on the texts that it will meet."""

INSTALL_HINT = "verify needs the checkpoint's libraries: pip install 'onnxruntime-ep-amx[verify]'"
