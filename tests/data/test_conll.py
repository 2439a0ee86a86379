import re

import pytest

from keras_seqlab.data import read_conll, read_conllu
from keras_seqlab.data.conll import reading

COLUMNS = "Ada\tB-person\n#\tO\nwrote\tO\n\n#\tO\n1\u00a0000\tO\nCafé\tB-place\n\n"
WORDS = [["Ada", "#", "wrote"], ["#", "1\u00a0000", "Café"]]
TAGS = [["B-person", "O", "O"], ["O", "O", "B-place"]]
CONLLU = """\
# text = Don't #
1-2|Don't|_|_|_|_|_|_|_|_
1|Do|do|AUX|VBP|_|0|root|_|_
2|n't|not|PART|RB|_|1|advmod|_|_
2.1|go|go|VERB|VB|_|_|_|_|_
3|#|#|SYM|NN|_|1|dep|_|_

1|New York|New York|PROPN|NNP|_|0|root|_|_

""".replace("|", "\t")
AS_SAVED = {
    "clean": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "a tab on blank lines": lambda text: text.replace("\n\n", "\n\t\n"),
    "more blank lines": lambda text: "\n" + text.replace("\n\n", "\n\n \n\n"),
    "trailing blanks": lambda text: text.replace("\n", " \t\n"),
    "no final newline": lambda text: text.rstrip("\n"),
}
COLUMNS_AS_SAVED = AS_SAVED | {
    "spaces": lambda text: text.replace("\t", " "),
    "aligned": lambda text: text.replace("\t", "    "),
    "tabs and spaces": lambda text: text.replace("\t", " ", 2),
    "DOCSTART": lambda text: "-DOCSTART- -X- -X- O\n\n" + text.replace("\n\n", "\n-DOCSTART-\n"),
    "metadata": lambda text: "# id = 1\n" + text.replace("\n\n", "\n\n# text = a b\n"),
    "comments": lambda text: "## a : b\n## id-1\tAda wrote\n" + text.replace("\n\n", "\n\n#\tnews\t[2009]\n"),
    "numbered": lambda text: "\n\n".join(
        "\n".join(f"{count}\t{line}" for count, line in enumerate(part.splitlines(), start=1))
        for part in text.split("\n\n")
    ),
    "header": lambda text: "Word\tTag\n" + text,
    "title and header": lambda text: "Tagged by Jo\t2021\n\nToken\tLabel\n" + text,
    "named columns": lambda text: "tag\tnote\tword\n" + re.sub(r"(.+)\t(.+)", r"\2\t-\t\1", text),
    "repeated header": lambda text: "word\ttag\n" + text.replace("\n\n", "\n\nword\ttag\n", 1),
    "more columns": lambda text: text.replace("\t", "\tNN\t"),
}


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "tagged.txt").write_bytes(text.encode(encoding))
        return tmp_path / "tagged.txt"

    return save


@pytest.mark.parametrize("form", COLUMNS_AS_SAVED)
def test_columns_as_people_save_them(saved, form):
    text = read_conll(saved(COLUMNS_AS_SAVED[form](COLUMNS)))
    assert (text.words, text.tags) == (WORDS, TAGS)
    assert text.labels == ["B-person", "B-place", "O"]


@pytest.mark.parametrize("form", AS_SAVED)
def test_conllu_as_people_save_it(saved, form):
    text = read_conllu(saved(AS_SAVED[form](CONLLU)))
    assert text.words == [["Do", "n't", "#"], ["New York"]]
    assert text.tags == [["AUX", "PART", "SYM"], ["PROPN"]]


def test_other_columns_separators_and_encodings(saved):
    assert read_conllu(saved(CONLLU), tag_column="xpos").tags == [["VBP", "RB", "NN"], ["NNP"]]
    assert read_conll(saved("1 a X O\n"), word_column=1, tag_column=2).tags == [["X"]]
    assert read_conll(saved("1 O\n2 O\n")).words == [["1", "2"]]
    assert read_conll(saved("a\nb\n"), tag_column=None).words == [["a", "b"]]
    assert read_conll(saved("<>\nG h\nend\n<>\nV e\n"), separators=["<>", "end"]).words == [["G"], ["V"]]
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        assert read_conll(saved(COLUMNS, encoding), encoding=encoding).words == WORDS
        with pytest.raises(ValueError, match=r"tagged\.txt' is not utf-8 text.*encoding="):
            read_conll(saved(COLUMNS, encoding))


@pytest.mark.parametrize(
    ("read", "text", "options", "message"),
    [
        (read_conll, COLUMNS.replace("wrote\tO", "wrote"), {}, "line 3: expected 2 columns but found 1"),
        (read_conll, "My tagged text\n\n" + COLUMNS, {}, "line 1: expected 2 columns but found 3"),
        (read_conll, COLUMNS, {"labels": ["O", "B-person"]}, "line 7: unknown tag 'B-place'"),
        (read_conll, "a,O\nb,O\n", {}, "line 1: .* Separate columns by tabs or spaces"),
        (read_conll, COLUMNS, {"tag_column": 2}, "line 1: .*tag_column=2"),
        (read_conll, '"word"\t"tag"\n"a"\t"O"\n', {}, "line 2: the columns are in quotes"),
        (read_conll, '"a"\t"O"\n', {}, "line 1: the columns are in quotes"),
        (read_conll, "My text\n\n" + COLUMNS * 4, {}, "line 1: 'My text' has no tab"),
        (read_conll, COLUMNS * 8 + "a O\nNew York\n", {}, "line 66: 'New York' has no tab"),
        (read_conll, CONLLU, {}, "is CoNLL-U"),
        (read_conll, " \n", {}, "holds no words"),
        (read_conllu, CONLLU.replace("\tnot", ""), {}, "line 4: expected 10 columns but found 9"),
        (read_conllu, CONLLU.replace("\n\n", "\n"), {}, "line 7: word 4 is due"),
        (read_conllu, CONLLU, {"labels": ["AUX"]}, "line 4: unknown tag 'PART'"),
        (read_conllu, COLUMNS, {}, "line 1: expected 10 columns"),
    ],
)
def test_errors_name_the_file_and_line(saved, read, text, options, message):
    with pytest.raises(ValueError, match=r"tagged\.txt'.*" + message):
        read(saved(text), **options)


def test_predictions_become_a_last_column(saved, tmp_path):
    path = tmp_path / "new" / "predicted.txt"
    read_conll(saved("-DOCSTART- O\r\n\r\nAda B\r\n# O")).write(path, [["O", "B"]])
    assert path.read_bytes() == b"-DOCSTART- O O\n\nAda B O\n# O B\n\n"

    read_conll(saved(COLUMNS)).write(path, TAGS[::-1])
    assert (read_conll(path).tags, read_conll(path, tag_column=1).tags) == (TAGS[::-1], TAGS)


def test_a_header_names_each_column_that_the_call_does_not_and_survives_writing(saved):
    path = saved("id word pos ner\n1 Ada NNP B\n")
    assert read_conll(path, tag_column=None).words == read_conll(path, tag_column=2).words == [["Ada"]]
    assert read_conll(path, word_column=0).words == [["1"]]
    read_conll(path).write(path, [["O"]])
    assert (read_conll(path).tags, read_conll(path, tag_column=-2).tags) == ([["O"]], [["B"]])


def test_predictions_replace_their_conllu_column_and_nothing_else(saved):
    path = saved(CONLLU)
    read_conllu(path).write(path, [["VERB", "PART", "SYM"], ["X"]])
    assert path.read_text() == CONLLU.replace("AUX", "VERB").replace("PROPN", "X")


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        (TAGS[:1], "1 predictions for 2 sentences"),
        ([TAGS[0], ["O"]], "Sentence 1 needs 3 tags"),
        ([TAGS[0], ["O", "O", "a\nb"]], "without spaces"),
        ([[0, 1, 2]] * 2, "must be a string"),
    ],
)
def test_a_failed_write_keeps_the_file(saved, predictions, message):
    path = saved(COLUMNS)
    with pytest.raises((ValueError, TypeError), match=message):
        read_conll(path).write(path, predictions)
    assert path.read_text("utf-8") == COLUMNS


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("content", "options", "words", "tags"),
    [
        ("1|Anna|B-PER\n2|lacht|O\n", {}, [["Anna", "lacht"]], "B-PER O"),
        ("1|김|PER_B\n2|왔다|-\n1|네|-\n", {}, [["김", "왔다"], ["네"]], "PER_B - -"),
        ("#|web|[2009-10-17]\n1|#|O|O\n2|Ulm|B-LOC|O\n", {"tag_column": 2}, [["#", "Ulm"]], "O B-LOC"),
        ("#|source|[date]\nUlm|NE|B-LOC\n", {}, [["Ulm"]], "B-LOC"),
        (
            "## 주석 : ##\n## 이름 : CHAR|TAG\n## id_0|가\n가|B-X\n |I-X\n#|O\n",
            {},
            [["가", " ", "#"]],
            "B-X I-X O",
        ),
        (" |O\n가|B-X\n", {}, [[" ", "가"]], "O B-X"),
        ("1|가|B-X\n2| |I-X\n", {}, [["가", " "]], "B-X I-X"),
        ("中 B-X\n\u3000 O\n  O\n", {}, [["中", "\u3000", " "]], "B-X O O"),
        ("科0|B-X\n技1|I-X\n20|O\n01|O\n", {}, [["科", "技", "2", "0"]], "B-X I-X O O"),
        ("科0|B-X\n技1|I-X\n馆10|I-X\n712|O\n", {}, [["科", "技", "馆", "7"]], "B-X I-X I-X O"),
        ("#|SYM\nyolo|X\n\n#tag|X\n", {"labels": ["SYM", "X"]}, [["#", "yolo"], ["#tag"]], "SYM X X"),
        ("第0|O\n2020|O\n", {}, [["第0", "2020"]], "O O"),
        ("第0|O\n10|O\n", {}, [["第0", "10"]], "O O"),
        ("\ufeffAnna|B-PER\n\ufeff|O\n\ufeffx|O\n", {}, [["Anna", "\ufeff", "x"]], "B-PER O O"),
    ],
)
def test_the_layouts_of_public_sets_are_read_and_written(saved, content, options, words, tags):
    path = saved(content.replace("|", "\t"))
    text = read_conll(path, **options)
    assert (text.words, [tag for sentence in text.tags for tag in sentence]) == (words, tags.split())
    predictions = [[f"t{place}" for place in range(len(sentence))] for sentence in words]
    text.write(path, predictions)
    assert (read_conll(path).words, read_conll(path).tags) == (words, predictions)


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_entity_may_begin_each_sentence_with_a_hash(saved):
    text = read_conll(saved("#\tB-HT\n北京\tI-HT\n\n#\tB-HT\n上海\tI-HT"))
    assert text.words == [["#", "北京"], ["#", "上海"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 Uni B-ORG O\n2 Ulm I-ORG O\n", "nested.*tag_column=2"),
        ("7 a O\n7 b O\n", "word_column=1"),
        ("1-1 Anna B-PER\n", "word_column=1"),
        ("# 来源\n北 B-LOC\n京 E-LOC\n\n好 O", "line 1 is read as a word.*comments"),
        ("# 来源\n北 S-LOC\n\n# 来源\n好 O", "line 1 is read as a word.*comments"),
        ("#\tsource\tspiegel\nAnna\tNE\tB-PER\n", "line 1 is read as a word.*comments"),
        ("word pos entity\nAnna NE B-PER\n", "read from 'pos'.*tag_column=1"),
        ("word tag pos\nAnna B-PER NE\n", "read from 'pos'.*tag_column=2"),
    ],
)
def test_a_doubtful_column_gets_a_warning(saved, content, message):
    with pytest.warns(UserWarning, match=message):
        read_conll(saved(content))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_another_encoding_is_named_even_if_its_bytes_pass_for_utf8(saved, encoding):
    with pytest.raises(ValueError, match="`encoding`"):
        read_conll(saved("Ada\tB\nwrote\tO\n\n", encoding))


@pytest.mark.parametrize("limit", ["MAX_LINE", "MAX_FILE"])
def test_a_size_past_the_limit_is_refused(saved, monkeypatch, limit):
    monkeypatch.setattr(reading, limit, 10)
    with pytest.raises(ValueError, match=r"over 10 \w+, the limit"):
        read_conll(saved(COLUMNS))


def test_public_files(data_dir):
    ewt = read_conllu(data_dir / "ud-english-ewt" / "en_ewt-ud-test.conllu")
    assert (len(ewt), sum(map(len, ewt.words)), len(ewt.labels)) == (2077, 25094, 17)
    wnut = read_conll(data_dir / "wnut17" / "wnut17train.conll")
    assert (len(wnut), sum(map(len, wnut.words)), len(wnut.labels)) == (3394, 62730, 13)
