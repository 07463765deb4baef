"""The hooks that run inside a training process."""
