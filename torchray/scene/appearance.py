"""What a sensor can tell of a geom beyond its shape: its label and its reflectivity."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchray import checks
from torchray.checks import Array
from torchray.errors import TorchrayError
from torchray.scene.selection import in_order

DEFAULTS = {"labels": np.int32(0), "reflectivity": np.float32(0.5)}
# A name, a pattern or an id, and its value.
Rule = tuple[str | int, float]


class Appearance(NamedTuple):
    """Rules, of which a geom takes the last that names it. Unlike tables, they hold in a config on another terrain."""

    labels: tuple[Rule, ...] = ()
    reflectivity: tuple[Rule, ...] = ()

    @classmethod
    def from_tables(cls, tables: Mapping[str, Array], names: Sequence[str]) -> "Appearance":
        def rules(what: str) -> tuple[Rule, ...]:
            geoms = np.flatnonzero(tables[what] != DEFAULTS[what]).tolist()
            return tuple((names[geom] or geom, tables[what][geom].item()) for geom in geoms)

        return cls(*map(rules, cls._fields))

    def extended(self, what: str, pairs: Iterable[Sequence[Any]], names: Sequence[str]) -> "Appearance":
        rules = dict(getattr(self, what))
        for wanted, value in pairs:
            geoms, name = in_order("geom", wanted, names), f"the {what.removesuffix('s')} of {wanted!r:.60}"
            value = checks.whole(name, value, most=2**31 - 1) if what == "labels" else checks.probability(name, value)
            for key in [wanted] if isinstance(wanted, str) else [names[geom] or geom for geom in geoms]:
                rules.pop(key, None)
                rules[key] = value
        return self._replace(**{what: tuple(rules.items())})

    def table(self, what: str, names: Sequence[str]) -> Array:
        """A value for each geom."""
        values, index = np.full(len(names), DEFAULTS[what]), {name: i for i, name in enumerate(names) if name}
        for wanted, value in getattr(self, what):
            known = index.get(wanted, wanted)
            values[known if isinstance(known, int) else in_order("geom", wanted, names)] = value
        return values

    def plain(self) -> dict[str, list[list[Any]]]:
        return {what: [list(rule) for rule in rules] for what, rules in self._asdict().items() if rules}

    def with_plain(self, stored: Mapping[str, Any], names: Sequence[str]) -> "Appearance":
        """With the rules in a file or a config: pairs, or a mapping."""
        result = self
        for what in DEFAULTS:
            rules = stored.get(what) or ()
            pairs = list(rules.items() if isinstance(rules, Mapping) else rules)
            if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
                raise TorchrayError(f"{what} must map geoms' names to values; got {rules!r:.200}")
            result = result.extended(what, pairs, names)
        return result
