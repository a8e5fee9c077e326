"""Generated text: its speed and error, and the key-value cache."""
