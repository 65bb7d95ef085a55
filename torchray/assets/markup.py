"""XML as robots' tools take it."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from torchray.checks import Array
from torchray.errors import TorchrayError


def parse(file: Path, *roots: str) -> Element:
    """Like ROS and Gazebo, it lets pass undeclared prefixes, dashes in comments, and comments before the header."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler, parser.buffer_text = builder.data, True
    content = re.sub(rb"(?s)<!--.*?(-->|\Z)", lambda comment: b"\n" * comment[0].count(b"\n"), file.read_bytes())
    try:
        parser.Parse(content.lstrip(), True)
    except expat.ExpatError as error:
        raise TorchrayError(f"it is not XML in UTF-8 or the encoding that it declares: {error}") from None
    root = builder.close()
    if root.tag not in roots:
        raise TorchrayError(f"it starts with <{root.tag:.60}>, and not with <{roots[0]}>")
    return root


def check_spelling(element: Element, *names: str, closed: bool = False) -> None:
    """Refuses what was probably meant as one of `names`, and would be passed over. An attribute's name starts with @.

    An element that is `closed` holds nothing else, so any other name may stand for one that it lacks.
    """
    given = {*(f"@{name}" for name in element.attrib), *(child.tag for child in element)}
    lacking = [name for name in names if name not in given]
    for name in sorted(given.difference(names)):
        meant = difflib.get_close_matches(name.lower(), names, 1, 0.8) or [*lacking[:1] * closed]
        meant = meant or [other for other in lacking if {name, other} == {"origin", "pose"}]
        if meant and ":" not in name:
            found, wanted = (f"the attribute {x[1:]:.60}" if x[0] == "@" else f"<{x:.60}>" for x in (name, meant[0]))
            subject = f" {element.get('name')!r:.100}" * ("name" in element.attrib)
            raise TorchrayError(f"the <{element.tag}>{subject} has {found}, which means nothing there; is it {wanted}?")


def numbers(text: str | None, default: Sequence[float], what: str) -> Array:
    """As many as `default` has."""
    try:
        values = np.array([float(word) for word in (text or "").split()] or default, float)
    except ValueError:
        values = np.zeros(0)
    if len(values) != len(default) or not np.isfinite(values).all():
        wanted = "a number" if len(default) == 1 else f"{len(default)} numbers parted by spaces"
        raise TorchrayError(f"{what} must be {wanted}, with decimal points; got {text!r:.100}")
    return values
