"""Tagged text in CoNLL's column formats."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from keras_seqlab._files import PathLike, staged
from keras_seqlab.data import _checks
from keras_seqlab.data.conll import _columns
from keras_seqlab.data.conll._columns import Row
from keras_seqlab.data.text import _lines

MAX_FILE = 1_000_000_000  # bytes. A file is held whole
MAX_LINE = 1_000_000  # characters

_CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_ENCODING_REMEDY = "Name its encoding, as in `encoding='cp1252'` or 'utf-16'."


@dataclasses.dataclass(frozen=True, repr=False)
class TaggedText:
    """The sentences of a file, from `read_conll` or `read_conllu`.

    Attributes:
        words: Each sentence's words.
        tags: Each sentence's tags. They are empty for a file that was read without any.
    """

    words: list[list[str]]
    tags: list[list[str]]
    _lines: list[str]
    _rows: list[list[Row]]
    _column_to_replace: int | None
    _headers: list[int] = dataclasses.field(default_factory=list)  # their line numbers

    @property
    def labels(self) -> list[str]:
        """The names of the tags that occur, sorted."""
        return sorted({tag for sentence in self.tags for tag in sentence})

    def __len__(self) -> int:
        return len(self.words)

    def __repr__(self) -> str:
        return f"<TaggedText of {len(self)} sentences and {sum(map(len, self.words))} words>"

    def write(self, path: PathLike, predictions: Iterable[Iterable[str]]) -> None:
        """Writes the file again in UTF-8, with predicted tags. If that fails, an existing file is kept.

        The predictions are added as a last column, which is what the scoring script conlleval expects, and a
        header gets the title "prediction" for it. In CoNLL-U they replace the column that was read, as the
        Universal Dependencies scorer expects. All other lines are kept.
        """
        predicted = [_checks.strings(f"predictions[{index}]", tags) for index, tags in enumerate(predictions)]
        if len(predicted) != len(self):
            raise ValueError(
                f"There are {len(predicted)} predictions for {len(self)} sentences. Give one for each."
            )
        lines = [line.strip(" \t") for line in self._lines]
        for index, (rows, tags) in enumerate(zip(self._rows, predicted, strict=True)):
            if len(tags) != len(rows) or not all(re.fullmatch(r"\S+", tag) for tag in tags):
                raise ValueError(
                    f"Sentence {index} needs {len(rows)} tags without spaces, one for each word. "
                    f"Received {len(tags)}: {_checks.brief(tags)}."
                )
            for (number, columns), tag in zip(rows, tags, strict=True):
                place = len(columns) if self._column_to_replace is None else self._column_to_replace
                tabbed = "\t" in (self._lines if " " in columns else lines)[number - 1]
                separator = "\t" if tabbed or self._column_to_replace is not None else " "
                lines[number - 1] = separator.join([*columns[:place], tag, *columns[place + 1 :]])
        for index, line in enumerate(lines if self._column_to_replace is None else ()):
            if (
                line.startswith("-DOCSTART-") and len(_columns.split(line)) > 1
            ):  # conlleval counts its columns too
                lines[index] += "\tO" if "\t" in line else " O"
        for number in self._headers:
            lines[number - 1] += "\tprediction" if "\t" in lines[number - 1] else " prediction"
        target = Path(path).expanduser().resolve()
        with staged(target.parent) as folder:
            (folder / target.name).write_text("\n".join(lines).rstrip("\n") + "\n\n", "utf-8", newline="\n")


def read_conll(
    path: PathLike,
    *,
    word_column: int | None = None,
    tag_column: int | None = -1,
    labels: Collection[str] | None = None,
    separators: Collection[str] = ("-DOCSTART-",),
    encoding: str = "utf-8",
) -> TaggedText:
    """Reads a file with a word and its tag on each line, and a blank line after each sentence.

    The columns are separated by tabs or spaces. The kind of line end, a byte-order mark and spaces on empty
    lines make no difference. A line with the wrong number of columns raises an error that names the file and
    the line. These variants are recognized:

    - A header such as `word tag` names the columns, and any title above it is skipped. There is a warning if
      the tags might be in another column.
    - A first column that counts the words, as in GermEval and Naver, is skipped, and a sentence ends where
      the count starts again. Other numbers or ids in the first column, such as `1-1`, give a warning.
    - A line above a sentence that begins with `#` or `##` and then a space or tab is a comment, unless it can
      be read as a word and its tag. If no other word has that tag, there is a warning, unless the tag begins
      an entity. Elsewhere, `#` and `"` are words.
    - A space between tabs, as in KLUE, is a word, and so is the ideographic space U+3000.
    - If each character is followed by its position in a word, as in Weibo's `科0`, the position is dropped,
      unless `word_column` is given.
    - A last column of nested entities, as in GermEval, is read with a warning. Pass `tag_column=2` for
      GermEval's outer entities.

    Args:
        path: The file.
        word_column, tag_column: Column indices, where -1 is the last. By default, they are those that a
            header names. Without a header, the words are in the first column that is not a count, and the
            tags in the last. `tag_column=None` reads only the words.
        labels: The tags that may occur. Any other tag raises an error that names its line.
        separators: A line that begins with one of these words ends a sentence, as a blank line does.
        encoding: The file's text encoding.

    Example:
        >>> import pathlib
        >>> _ = pathlib.Path("train.txt").write_text("Ada B-person\\nwrote O\\n\\n# O\\n")
        >>> text = ksl.data.read_conll("train.txt")
        >>> text.words, text.labels
        ([['Ada', 'wrote'], ['#']], ['B-person', 'O'])
    """
    separators = _checks.strings("separators", separators)
    lines = _read_lines(path, encoding)
    known = [] if labels is None else _checks.strings("labels", labels)
    sentences: list[list[Row]] = [[]]
    for number, line in enumerate(lines, start=1):
        columns = _columns.split(line)
        if not columns[0] or columns[0] in separators:
            sentences.append([])
        else:
            sentences[-1].append((number, columns))
    sentences = _columns.without_comments(path, [*filter(None, sentences)], lines, known)
    headers = []
    if header := _columns.header([row for sentence in sentences for row in sentence]):
        top, named_words, named_tags = header
        titles = _columns.split(lines[top - 1])
        # Files that were joined repeat their header.
        headers = [number for rows in sentences for number, columns in rows if columns == titles]
        skipped = {*range(top), *headers}
        sentences = [*filter(None, ([row for row in rows if row[0] not in skipped] for rows in sentences))]
        word_column = named_words if word_column is None else word_column
        if tag_column == -1:
            tag_column = named_tags[-1]
            _columns.doubt_titles(path, titles, named_words, named_tags)
    _check_not_empty(path, sentences)
    rows = [row for sentence in sentences for row in sentence]
    if len(rows[0][1]) == 10 and rows[0][1][0] in ("1", "1-2") and not word_column and tag_column == -1:
        raise ValueError(f"'{path}' is CoNLL-U, whose first column is not the word. Use `read_conllu`.")

    width, needed = _columns.usual_width(rows, lines), 1 if tag_column is None else 2
    has_spare_column = width > needed and word_column != 0 and tag_column not in (0, -width)
    numbered = has_spare_column and _columns.counts_words(rows)
    if numbered:
        sentences = _columns.cut_where_counting_restarts(sentences)
    elif has_spare_column and word_column is None:
        _columns.doubt_numbers(path, rows)
    place = int(numbered) if word_column is None else word_column
    _columns.restore_spaces(rows, lines, width, place)
    _check_columns(path, rows, width, place, tag_column)
    if tag_column is not None and labels is None:
        _check_lines_without_tabs(path, rows, lines, tag_column)
    if tag_column == -1 and width > 2:
        _columns.doubt_nested_tags(path, rows, numbered)
    words, tags = _words_and_tags(path, sentences, place, tag_column, None if labels is None else known)
    words = _columns.without_positions(words) if word_column is None else words
    return TaggedText(words, tags, lines, sentences, None, headers)


def read_conllu(
    path: PathLike,
    *,
    tag_column: str = "upos",
    labels: Collection[str] | None = None,
    encoding: str = "utf-8",
) -> TaggedText:
    """Reads Universal Dependencies' format, without comments, multiword tokens (3-4) and empty nodes (8.1).

    Args:
        path: The file.
        tag_column: The column of tags: "upos", "xpos", "deprel" or another of CoNLL-U's.
        labels, encoding: As for `read_conll`.

    Example:
        >>> import pathlib
        >>> _ = pathlib.Path("a.conllu").write_text("1\\tGo\\tgo\\tVERB\\tVB\\t_\\t0\\troot\\t_\\t_\\n")
        >>> ksl.data.read_conllu("a.conllu", tag_column="xpos").tags
        [['VB']]
    """
    if tag_column not in _CONLLU_COLUMNS[2:]:
        raise ValueError(f"`tag_column` must be one of {_CONLLU_COLUMNS[2:]}. Received: {tag_column!r}.")
    lines = _read_lines(path, encoding)
    sentences = [*filter(None, _conllu_sentences(path, lines))]
    _check_not_empty(path, sentences)
    place = _CONLLU_COLUMNS.index(tag_column)
    return TaggedText(*_words_and_tags(path, sentences, 1, place, labels), lines, sentences, place)


def _conllu_sentences(path: PathLike, lines: list[str]) -> Iterator[list[Row]]:
    sentence: list[Row] = []
    for number, line in enumerate([*lines, ""], start=1):
        if not (line := line.strip(" \t")):
            yield sentence
            sentence = []
        elif not line.startswith("#"):
            row = number, _columns.split(line)
            _check_width(path, [row], len(_CONLLU_COLUMNS))
            if (word_id := row[1][0]) == str(len(sentence) + 1):
                sentence.append(row)
            elif not re.fullmatch(r"\d+[-.]\d+", word_id):
                raise ValueError(
                    f"'{path}', line {number}: word {len(sentence) + 1} is due, but the id is {word_id!r}. "
                    "Number each sentence's words from 1, and put a blank line between sentences only."
                )


def _read_lines(path: PathLike, encoding: str) -> list[str]:
    file = Path(path).expanduser()
    if file.stat().st_size > MAX_FILE:
        raise ValueError(f"'{path}' has over {MAX_FILE:,} bytes, the limit. Cut it into several files.")
    try:
        with file.open(encoding=encoding) as stream:
            lines = _lines.bounded(stream, path, MAX_LINE, "Put one word on each line.")
            # Joined files have byte-order marks on later lines too. One that stands alone there is a word.
            return [
                (line if index and line[1:2].isspace() else _lines.unmarked(line)).removesuffix("\n")
                for index, line in enumerate(lines)
            ]
    except UnicodeError as error:
        raise ValueError(f"'{path}' is not {encoding} text ({error}). {_ENCODING_REMEDY}") from None


def _check_not_empty(path: PathLike, sentences: list[list[Row]]) -> None:
    if not sentences:
        raise ValueError(f"'{path}' holds no words. Pass a file with one word a line.")


def _check_columns(
    path: PathLike, rows: list[Row], width: int, word_column: int, tag_column: int | None
) -> None:
    _check_width(path, rows, width)
    if width > 1 and all(re.fullmatch('".*"', column) for _, columns in rows for column in columns):
        raise ValueError(
            f"'{path}', line {rows[0][0]}: the columns are in quotes, which would count as part of "
            "each word and tag. Save the file without quoting."
        )
    wanted = [word_column] if tag_column is None else [word_column, tag_column]
    if len({column % width for column in wanted if -width <= column < width}) < len(wanted):
        raise ValueError(
            f"'{path}', line {rows[0][0]}: {_checks.brief(rows[0][1])} has {width} column(s), so word_column="
            f"{word_column} and tag_column={tag_column} do not fit. Separate columns by tabs or spaces, "
            "or pass `tag_column=None` for a file without tags."
        )


def _check_width(path: PathLike, rows: list[Row], width: int) -> None:
    for number, columns in rows:
        if len(columns) != width:
            raise ValueError(
                f"'{path}', line {number}: expected {width} columns but found {len(columns)}, "
                f"{_checks.brief(columns)}. Complete or remove the line. A word with a space needs tabs "
                "between the columns. If the line is garbled, name the file's `encoding`."
            )


def _check_lines_without_tabs(path: PathLike, rows: list[Row], lines: list[str], tag_column: int) -> None:
    """Among tabs, a title or an untagged "New York" would pass for a word and a tag of its own."""
    tabbed = {number for number, _ in rows if "\t" in lines[number - 1].rstrip(" \t")}
    spaced = [(number, columns) for number, columns in rows if number not in tabbed]
    if len(spaced) > len(rows) / 20:
        return
    known = {columns[tag_column] for number, columns in rows if number in tabbed}
    for number, columns in spaced:
        if columns[tag_column] not in known:
            raise ValueError(
                f"'{path}', line {number}: {_checks.brief(lines[number - 1])} has no tab, unlike the lines "
                f"around it, and {columns[tag_column]!r} is a tag on none of those. Remove the line, or put "
                "a tab before its tag."
            )


def _words_and_tags(
    path: PathLike,
    sentences: list[list[Row]],
    word_column: int,
    tag_column: int | None,
    allowed: Collection[str] | None,
) -> tuple[list[list[str]], list[list[str]]]:
    words = [[columns[word_column] for _, columns in rows] for rows in sentences]
    if tag_column is None:
        return words, [[] for _ in sentences]
    if allowed is not None:
        known = set(_checks.strings("labels", allowed))
        for number, columns in (row for rows in sentences for row in rows):
            if columns[tag_column] not in known:
                raise ValueError(
                    f"'{path}', line {number}: unknown tag {columns[tag_column]!r}. Correct it, or add it "
                    f"to the known tags: {', '.join(sorted(known))}."
                )
    return words, [[columns[tag_column] for _, columns in rows] for rows in sentences]
