"""A scene on a device, and casting into it."""
