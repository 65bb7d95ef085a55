"""The public API as text, a line per name. After adding to it: python -m tests.api"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import typing
from pathlib import Path

import torch

from torchray.commands import cli

RECORD = Path(__file__).with_name("api.txt")
# Each public module, and the package that it needs.
MODULES = dict.fromkeys(
    (
        "torchray",
        *(f"torchray.{name}" for name in ("backends", "backends.conformance", "contract", "nn", "patterns", "viz")),
    )
) | {f"torchray.integrations.{name}": name for name in ("mjlab", "rsl_rl", "torchrl", "unilab", "unisim")}


def signature(function):
    """Less the annotations, whose spelling depends on Python's version."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            options = typing.get_args(parameter.annotation)[0].__annotations__
            shared = inspect.signature(importlib.import_module("torchray.sensors.sensor").Sensor).parameters
            parameters += [shared[name] for name in options]
        elif parameter.name != "self":
            parameters.append(parameter)
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("torchray")]
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    if "__init__" in {member for base in ours for member in vars(base)} and not getattr(kind, "_is_protocol", False):
        yield name + signature(kind.__init__)
    else:
        yield name + (f"({', '.join(kind._fields)})" if hasattr(kind, "_fields") else "")
    for member in sorted({member for base in ours for member in vars(base)} - {*fields, "extra_repr"}):
        value = getattr(kind, member)
        if member in ("__call__", "__getitem__", "__iter__", "__enter__") or not member.startswith("_"):
            yield f"{name}.{member}" + (signature(value) if inspect.isroutine(value) else "")


def of_module(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if isinstance(value, enum.EnumType):
            yield f"{name}: {' '.join(value.__members__)}"
        elif inspect.isclass(value):
            yield from members(name, value)
        else:
            yield name + (signature(value) if inspect.isfunction(value) else "")


def of_ops():
    return [str(op.default._schema) for op in (torch.ops.torchray.cast, torch.ops.torchray.cast_into)]


def of_commands():
    (commands,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            yield f"{command} {' '.join(action.option_strings) or action.metavar}{choices}"


SECTIONS = {name: lambda name=name: of_module(name) for name in MODULES} | {"ops": of_ops, "commands": of_commands}


def recorded():
    sections = (section.splitlines() for section in RECORD.read_text().split("\n\n"))
    return {title.removeprefix("# "): lines for title, *lines in sections}


if __name__ == "__main__":
    RECORD.write_text("\n".join("\n".join([f"# {name}", *lines(), ""]) for name, lines in SECTIONS.items()))
