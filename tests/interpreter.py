"""Turns on Triton's interpreter, and spares it work that takes most of its time."""

import importlib.util
import os


def install():
    """Call it before Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    # It patches the language anew at each call of a function, where once for each module in a launch does the same.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
