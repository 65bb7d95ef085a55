"""Ray casting kernels: tensors in, tensors out. Internal to torchray."""
