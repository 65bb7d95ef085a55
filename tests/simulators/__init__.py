"""The conformance world in each real engine: a module per backend, each with a class `Engine`."""
