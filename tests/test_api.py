"""api.txt records the documented API. Whatever it does not list is free to change.

A line is a name, with its documented parameters if it is called. Further ones must have defaults.
"""

import argparse
import importlib
import inspect
import re
import typing
from functools import reduce
from pathlib import Path

import pytest
import torch

import torchray_cli as cli

ROOT = Path(__file__).parent.parent
_sections = (section.splitlines() for section in (ROOT / "tests/api.txt").read_text().split("\n\n"))
RECORD = {title.removeprefix("# "): lines for title, *lines in _sections}
MODULES = [name for name in RECORD if name.startswith("torchray")]


def parameters_of(function):
    """Less the annotations, whose spelling depends on Python's version."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            options = typing.get_args(parameter.annotation)[0].__annotations__
            found += [inspect.signature(function.__base__).parameters[name] for name in options]
        elif parameter.name != "self":
            found.append(parameter)
    return [parameter.replace(annotation=parameter.empty) for parameter in found]


def module_of(name):
    if name.startswith("torchray.integrations."):
        package = name.rpartition(".")[2]
        pytest.importorskip(package, reason=f"{package} is not installed")
    return importlib.import_module(name)


@pytest.mark.parametrize("name", MODULES)
def test_each_recorded_name_is_there_and_takes_its_parameters(name):
    module = module_of(name)
    for line in RECORD[name]:
        path, called, _ = line.partition("(")
        value = reduce(getattr, path.split("."), module)
        if called:
            named = set(re.findall(r"[(*\s](\w+)(?=[=,)])", line))
            kept = [part for part in parameters_of(value) if part.name in named or part.default is part.empty]
            assert path + str(inspect.Signature(kept)) == line


def test_only_documented_names_are_recorded():
    pages = (ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("notebooks/*.ipynb"))
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in pages)))
    names = {line.partition("(")[0].rpartition(".")[2] for name in MODULES for line in RECORD[name]}
    assert {name for name in names - words if not name.startswith("__")} == set()


def test_the_ops_are_as_recorded():
    assert [str(op.default._schema) for op in (torch.ops.torchray.cast, torch.ops.torchray.cast_into)] == RECORD["ops"]


def test_the_commands_have_their_flags():
    (commands,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    flags = {
        f"{command} {' '.join(action.option_strings) or action.metavar}"
        + (f" {{{','.join(action.choices)}}}" if action.choices else "")
        for command, parser in commands.choices.items()
        for action in parser._actions
    }
    assert set(RECORD["commands"]) <= flags
