"""Entity tags, such as "B-person"."""

from typing import Any

_ROLES = {"B": "B", "I": "I", "E": "E", "S": "S", "L": "E", "U": "S"}  # BILOU is BIOES by other letters


def split(tag: Any) -> tuple[str, str]:
    """A tag's role, one of B, I, O, E and S, and its entity type."""
    if not isinstance(tag, str):
        raise TypeError(
            f"Entity tags are names such as 'B-person'. Received: {tag!r}. Look up each id first."
        )
    if tag == "O":
        return "O", ""
    role, _, kind = tag.partition("-")
    if role not in _ROLES:
        raise ValueError(
            f"{tag!r} is not an entity tag. Write 'O', or B, I, E or S and a type, as in 'B-person'."
        )
    return _ROLES[role], kind
