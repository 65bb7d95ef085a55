"""Readers of geometry files, one for each kind of format."""
