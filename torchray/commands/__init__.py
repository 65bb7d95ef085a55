"""The `torchray` command and its subcommands."""
