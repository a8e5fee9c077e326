"""The task classes and the commands: speed from text to result, and memory."""
