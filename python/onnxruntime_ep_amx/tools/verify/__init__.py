"""`ort-amx verify`: an exported model against its checkpoint, on the texts that it will meet."""
