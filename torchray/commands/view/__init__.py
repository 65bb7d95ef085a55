"""What `torchray view` runs."""
