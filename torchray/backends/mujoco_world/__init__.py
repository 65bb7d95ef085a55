"""How the backends of MuJoCo's family notice what their simulator changes, and follow or refuse it."""
