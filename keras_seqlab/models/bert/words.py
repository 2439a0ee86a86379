"""The words of raw text, as a model knows them.

A tagger learns at the first subword token ("piece") of each word, and its output elsewhere means nothing.
So raw text has to be split as the training words were, which `habits_of` records. A habit is one of:

    "alone hangul"    a character of this kind was a word by itself
    "run hangul"      one continued a word
    "join - B-org"    this punctuation mark stood between the letters of a word with this tag
    "lead @ B-user"   this one stood before them
    "end C++ B-tool"  this word ended in punctuation. It says nothing of others, which may end a sentence
    "alone particle"  a Korean particle was a word by itself, though text has no space before it
"""

import dataclasses
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

import numpy as np

from keras_seqlab.data.tokenizers._scripts import Span, Splitter, kind, locate, past_marks
from keras_seqlab.data.tokenizers.base import Pieces, Tokenizer

_INITIALS = re.compile(r"(?:[^\W\d_]{1,2}\.){2,}")
_POSSESSIVE = re.compile(r"['\u2019][sS]\b")
_SOLID = re.compile(r"\S+")
_MARK_RUN = re.compile(r"(?<!\S)[^\w\s]+(?!\S)|([^\w\s])\1+")  # such as ":)" by itself, or "..."
_PARTICLES = frozenset("는를에")
_USUAL_LINKS = frozenset({"join -", "join '", "join ."})  # for a tagger that was trained elsewhere
_MOST_MARKS = 8  # in a row within a word, as in "://"
_JOINER = "\u200d"  # binds the parts of an emoji


@dataclasses.dataclass(frozen=True)
class Words:
    """A text's pieces, numbered by these words, and each word's characters."""

    pieces: Pieces
    spans: list[Span]


def in_text(text: str, pieces: Pieces, open_ended: Set[str] = frozenset({"unspaced", "hangul"})) -> Words:
    """The tokenizer's words. Those in the `open_ended` scripts, which may be clauses, end at each piece."""
    spans: list[Span] = []
    firsts, last_kind = np.diff(pieces.word_ids, prepend=-1) != 0, ""
    opener = None  # the piece of white space that starts the coming word
    for index, (start, stop) in enumerate(pieces.offsets.tolist()):
        if start == stop:
            opener, firsts[index] = index if firsts[index] and opener is None else opener, False
            continue
        own = kind(text[start])
        if spans and (start < spans[-1][1] or (own == "mark" and start == spans[-1][1])):
            firsts[index] = False  # a part of the letter before
        else:
            may_end = not open_ended.isdisjoint((own, last_kind)) and not text.endswith(_JOINER, 0, start)
            firsts[index] |= may_end or opener is not None or not spans
        spans.append((start if firsts[index] else spans.pop()[0], past_marks(text, stop, len(text))))
        last_kind = next((k for k in map(kind, text[start:stop][::-1]) if k != "mark"), last_kind)
        if opener is not None:
            firsts[opener], firsts[index], opener = firsts[index], False, None
    return Words(dataclasses.replace(pieces, word_ids=np.cumsum(firsts, dtype=np.int32) - 1), spans)


def habits_of(tagged: Iterable[tuple[str, str]]) -> set[str]:
    """What words, each with its tag, show of how text is cut."""
    found = set()
    for word, tag in set(tagged):
        kinds = [kind(character) for character in word]
        bases = [k for k in kinds if k != "mark"] or kinds
        if len(bases) == 1:
            found.add(f"alone {bases[0]}")
        found |= {f"run {k}" for before, k in itertools.pairwise(bases) if k == before}
        letters = [index for index, k in enumerate(kinds) if k != "punctuation"] or [0]
        found |= {
            f"{_link(word, index, index < letters[0])} {tag}"
            for index in range(letters[-1])
            if kinds[index] == "punctuation"
        }
        if kinds[-1:] == ["punctuation"] != kinds[letters[0] :][:1] and "space" not in kinds and tag != "O":
            found.add(f"end {word} {tag}")
        if word in _PARTICLES:
            found.add("alone particle")
    return found


def _link(text: str, index: int, leads: bool) -> str:
    """The habit that would keep this punctuation mark in a word. "O'Brien" says nothing about "Anna's"."""
    mark = "'s" if _POSSESSIVE.match(text, index) else text[index].replace("\u2019", "'")
    return f"{'lead' if leads else 'join'} {mark}"


def links_by_type(habits: Set[str], types: Mapping[str, str | None]) -> set[tuple[str, str | None]]:
    """The habits about punctuation, each with the entity type of its tag, or None outside entities."""
    parts = (habit.split(" ", 2) for habit in habits if habit.startswith(("join ", "lead ", "end ")))
    links = {(f"{how} {mark}", types[tag]) for how, mark, tag in parts if tag in types}
    # One stray "(see" among the training words must not hide every name in brackets.
    return {
        (link, entity) for link, entity in links if entity is not None or link[0] == "j" or link[-1] in "@#"
    }


def for_tagging(
    texts: list[str], tokenizer: Tokenizer, habits: Set[str], split: Splitter | None
) -> list[Words]:
    if split is not None:
        return _of_spans(texts, [locate(text, split, "split") for text in texts], tokenizer)
    in_words = {"unspaced"} if "run unspaced" in habits else set()
    in_words |= {"hangul"} if {"run hangul", "alone particle"} <= habits else set()
    if in_words and not in_words.isdisjoint(map(kind, set().union(*texts))):
        warnings.warn(
            "This tagger learned from words that are written without spaces between them, and raw text does "
            "not show where they end, so entities may end in the wrong place. Pass the segmenter as `split`.",
            stacklevel=3,
        )
    alone = {
        k for k in ("unspaced", "hangul", "letter") if f"alone {k}" in habits and f"run {k}" not in habits
    }
    if alone:
        alone |= {k for k in ("space", "mark") if f"alone {k}" in habits}
    open_ended = {"unspaced"} if "run hangul" in habits else {"unspaced", "hangul"}
    found = [in_text(*parts, open_ended) for parts in zip(texts, tokenizer.tokenize(texts), strict=True)]
    spans = [words.spans for words in found]
    if tokenizer._cutter.ids_show_words:
        if not alone:
            return found
        spans = [list(_characters(text, its, alone)) for text, its in zip(texts, spans, strict=True)]
        return _of_spans(texts, spans, tokenizer)

    # Here a piece depends on its neighbours: "Paris" is another after "(" than after a space, and ")." is
    # one. So the text is cut into words as the training text was, and each is encoded by itself.
    spans = [
        list(_characters(text, _without_spaces(text, its), alone | {"punctuation"}))
        for text, its in zip(texts, spans, strict=True)
    ]
    whole = _as_in_training(texts, spans, habits)
    return [_in_parts(*both) for both in zip(_of_spans(texts, whole, tokenizer), spans, strict=True)]


def rejoin(
    text: str, spans: list[Span], types: Sequence[str | None], links: Set[tuple[str, str | None]]
) -> Iterator[tuple[int, Span]]:
    """Puts together what the tokenizer cut at punctuation, where training words of that type held it.

    Yields the index of each whole word's first part, and the word's characters.
    """
    first = 0
    while first < len(spans):
        last, has_letters = first, False
        for part in range(first, len(spans)):
            at, stop = spans[part]
            if part > first and (at != spans[part - 1][1] or part > last + _MOST_MARKS):
                break
            # One piece of BPE may hold several marks, and letters after them, as "://" and "'s" do.
            marks = list(
                itertools.takewhile(lambda index: kind(text[index]) == "punctuation", range(at, stop))
            )
            if any((_link(text, index, not has_letters), types[first]) not in links for index in marks):
                break
            if has_letters and part == last + 1 and not marks:
                break
            if not marks or any(kind(character) != "mark" for character in text[marks[-1] + 1 : stop]):
                last, has_letters = part, True  # so punctuation at the end stays outside
        start = spans[first][0]
        for part, (_, stop) in enumerate(spans[last + 1 : last + _MOST_MARKS], last + 1):
            if (f"end {text[start:stop]}", types[first]) in links or (
                part == last + 1 and _INITIALS.fullmatch(text, start, stop)
            ):
                last = part
        yield first, (start, spans[last][1])
        first = last + 1


def _characters(text: str, spans: list[Span], alone: Set[str]) -> Iterator[Span]:
    """Cuts words around each character of the kinds that stood `alone` in training."""
    previous = None
    for start, stop in spans:
        if "space" in alone and previous is not None:
            yield from ((at, at + 1) for at in range(previous, start) if text[at].isspace())
        cuts, before = [start], kind(text[start])
        for at in range(start + 1, stop):
            own = kind(text[at])
            if own == "mark" and own not in alone:
                continue
            if (own in alone or before in alone) and text[at].isprintable():
                cuts.append(at)
            before = own
        yield from itertools.pairwise([*cuts, stop])
        previous = stop


def _as_in_training(texts: list[str], spans: list[list[Span]], habits: Set[str]) -> list[list[Span]]:
    """Joins what was cut at punctuation, wherever training words of any type held it."""
    types = {habit.split(" ", 2)[-1]: None if habit.endswith(" O") else "" for habit in habits}
    links = {link for link, _ in links_by_type(habits, types)} if habits else _USUAL_LINKS
    untyped = {(link, None) for link in (*links, "lead 's")}
    found = []
    for text, parts in zip(texts, spans, strict=True):
        runs = _MARK_RUN.finditer(text) if "run punctuation" in habits or not habits else ()
        inside = {at for run in runs for at in range(run.start() + 1, run.end())}
        whole: list[Span] = []
        for _, (start, stop) in rejoin(text, parts, [None] * len(parts), untyped):
            goes_on = start in inside and stop == start + 1 and whole and whole[-1][1] == start
            whole.append((whole.pop()[0] if goes_on else start, stop))
        found.append(whole)
    return found


def _without_spaces(text: str, spans: list[Span]) -> list[Span]:
    """An added token may hold a space, which no training word does."""
    return [found.span() for span in spans for found in _SOLID.finditer(text, *span)]


def _in_parts(words: Words, parts: list[Span]) -> Words:
    """Numbers the pieces of whole words by the `parts` of those words, wherever a piece starts one."""
    pieces, spans = words.pieces, np.array(words.spans, int).reshape(-1, 2)
    places = spans[pieces.word_ids, :1] + pieces.offsets
    opens = np.isin(places[:, 0], [start for start, _ in parts]) & (np.diff(places[:, 0], prepend=-1) > 0)
    opens[1:] &= places[1:, 0] >= places[:-1, 1]
    opens[pieces.first_pieces] = True
    places[pieces.first_pieces, 0] = spans[:, 0]
    starts = places[opens, 0]
    stops = np.minimum(np.append(starts[1:], spans[-1:, 1]), spans[pieces.word_ids[opens], 1])
    numbered = dataclasses.replace(pieces, word_ids=np.cumsum(opens, dtype=np.int32) - 1)
    return Words(numbered, list(zip(starts.tolist(), stops.tolist(), strict=True)))


def _of_spans(texts: list[str], spans: list[list[Span]], tokenizer: Tokenizer) -> list[Words]:
    sentences = [[text[start:stop] for start, stop in its] for text, its in zip(texts, spans, strict=True)]
    return [Words(*parts) for parts in zip(tokenizer.tokenize_words(sentences), spans, strict=True)]
