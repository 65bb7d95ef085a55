"""Readers of geometry files, one for each format. They give plain arrays, and know no scene."""
