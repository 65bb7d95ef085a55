"""Modules that read poses from a TensorDict and write what their rays find."""
