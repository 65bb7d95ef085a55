"""Sensors with their stages: running them, their config, and their export."""
