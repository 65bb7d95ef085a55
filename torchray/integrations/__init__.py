"""One module per learning framework. Each imports its framework, so import the one you use by name."""
