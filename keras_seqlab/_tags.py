"""Entity tags, such as "B-person", in the spellings that public data sets use."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

Tag = tuple[str, str]  # a role, one of B, I, O, E and S, and an entity type
_Reading = dict[str, Tag]

# BILOU and BMEWO are BIOES by other letters.
_ROLES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
_OUTSIDE = ("O", "o", "-")
_USUAL = re.compile(r"(?P<role>[BIELSU])(-(?P<kind>.*))?")
_FIRST, _LAST = r"(?P<role>[{}])([-_:](?P<kind>.*))?", r"((?P<kind>.+)[-_:])?(?P<role>[{}])"
_CAPITALS = "".join(_ROLES)
# Capitals come first, so that the "b" of "B-b" is a type.
_SPELLINGS = [
    [re.compile(order.format(letters)) for order in (_FIRST, _LAST)]
    for letters in (_CAPITALS, _CAPITALS + _CAPITALS.lower())
]
_REMEDY = "Write each tag as 'O', or as B, I, E or S and an entity type, as in 'B-person'."


def split(tag: Any) -> Tag:
    """One tag's role and type. `parse` is surer, since the other tags show how this one is spelled."""
    return parse([tag])[0]


def parse(labels: Iterable[Any], bare_types: bool = False) -> list[Tag]:
    """Each label's role and type, with one spelling for all: the role either first or last.

    With `bare_types`, a name without a role is an I of that type.
    """
    labels = list(labels)
    for label in labels:
        if not isinstance(label, str):
            raise TypeError(
                f"Entity tags are names such as 'B-person'. Received: {label!r}. Look up each id first."
            )
    distinct = dict.fromkeys(labels)
    if "-" in distinct and ("O" in distinct or "o" in distinct):
        raise ValueError(
            "The tag '-' is ambiguous beside 'O': it may mark a word outside any entity, or one that was not "
            "tagged. Replace it by 'O', or leave those sentences out."
        )
    names = [name for name in distinct if name not in _OUTSIDE]
    reading = _with_bare_types(names) if bare_types else _in_one_spelling(names)
    return [reading.get(label, ("O", "")) for label in labels]


def spans(tags: Iterable[Tag]) -> list[tuple[str, int, int]]:
    """Each entity's `(type, start, stop)`. As in conlleval, an I or E that continues nothing begins one."""
    found: list[tuple[str, int, int]] = []
    open_kind = None
    for step, (role, kind) in enumerate(tags):
        if role in "IE" and kind == open_kind:
            found[-1] = (kind, found[-1][1], step + 1)
        elif role != "O":
            found.append((kind, step, step + 1))
        open_kind = kind if role in "BI" else None
    return found


def _read(names: list[str], spelling: re.Pattern[str]) -> _Reading:
    """Those of the names that `spelling` fits."""
    matches = filter(None, map(spelling.fullmatch, names))
    return {match[0]: (_ROLES[match["role"].upper()], match["kind"] or "") for match in matches}


def _in_one_spelling(names: list[str]) -> _Reading:
    for spellings in _SPELLINGS:
        first, last = (_read(names, spelling) for spelling in spellings)
        if len(first) == len(last) == len(names) and first != last:
            name = next(name for name in names if first[name] != last[name])
            doubt = f"The tag {name!r} is ambiguous: its type may be {first[name][1]!r} or {last[name][1]!r}."
            if not all(map(_USUAL.fullmatch, names)):
                raise ValueError(f"{doubt} Give the type a longer name. {_REMEDY}")
            warnings.warn(f"{doubt} The first is assumed. Give the type a longer name.", stacklevel=4)
        for reading, spelling in zip((first, last), spellings, strict=True):
            if len(reading) == len(names):
                _check_whole(names, spelling)
                return reading
    if strays := [name for name in names if name not in first and name not in last]:
        raise ValueError(f"{strays[0]!r} is not an entity tag. {_REMEDY}")
    before, after = (next(name for name in names if name not in reading) for reading in (last, first))
    raise ValueError(
        f"The tags mix two spellings, so they are ambiguous: {before!r} has its position marker before the "
        f"entity type, and {after!r} has it after. {_REMEDY}"
    )


def _check_whole(names: list[str], spelling: re.Pattern[str]) -> None:
    """W is a whole entity in BMEWO, where no other letter is. Elsewhere it may stand for any word."""
    letters = {match["role"].upper(): match[0] for match in filter(None, map(spelling.fullmatch, names))}
    if "W" in letters and (letters.keys() & {"S", "U"} or (len(letters["W"]) == 1 and "E" not in letters)):
        raise ValueError(
            f"The tag {letters['W']!r} is ambiguous: W may mark a whole entity, as in BMEWO, or any word. "
            "Write S for an entity of one word, and 'O' for a word outside."
        )


def _with_bare_types(names: list[str]) -> _Reading:
    """A type may be called "e-mail" or "VITAMIN_B", so a rarer spelling must show a type in two roles."""
    readings = [_read(names, spelling) for spellings in _SPELLINGS for spelling in spellings]
    shown = [found for found in readings if len(set(found.values())) > len({k for _, k in found.values()})]
    tagged = max([_read(names, _USUAL), *shown], key=len)
    if not shown and len(readings[0]) == len(names) and all(name[1:2] == "-" for name in names):
        tagged = readings[0]
    reading = _in_one_spelling(list(tagged))
    bare = [name for name in names if name not in reading]
    doubtful = [name for name in bare if any(name in found for found in readings)]
    if bare and not {"B", "I"} & {role for role, _ in reading.values()}:
        doubtful += reading
    if doubtful:
        warnings.warn(
            f"The labels {doubtful} are ambiguous: each may be the name of an entity type, or a position "
            f"marker and a type. Put 'I-' before a type's name. {_REMEDY}",
            stacklevel=4,
        )
    return {name: ("I", name) for name in bare} | reading
