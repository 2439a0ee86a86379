import csv
import gzip
import io

import pytest

from keras_seqlab.data import Corpus, PretrainingDataset
from keras_seqlab.data.text import _tables

RECORDS = [["label", "review"], ["good", 'Fine, "really"; yes\n\nTwo'], ["review", "雨"], ["bad", ""]]
DOCUMENTS = [['Fine, "really"; yes', "Two"], ["雨"]]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def table(records=RECORDS, **options):
    stream = io.StringIO()
    csv.writer(stream, **options).writerows(records)
    return stream.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(text, name="reviews.csv"):
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return tmp_path / name

    return save


AS_SAVED = {
    "clean.csv": table(),
    "tabs.TSV.gz": table(delimiter="\t"),
    "semicolons.csv": "\ufeffsep=;\n" + table(delimiter=";", quoting=csv.QUOTE_ALL),
    "title.csv": 'Reviews\nOur "best,\n,\n' + table(),
    "capitals.csv": table().replace("label,review", "Label, REVIEW "),
    "empty rows.csv": table([[*row, ""] for record in RECORDS for row in (record, [""], [])]),
    "joined.csv": table(RECORDS[:2]) + "\ufeff" + table([RECORDS[0], *RECORDS[2:]]),
    "joined with empty cells.csv": table([[*row, ""] for row in (*RECORDS[:2], RECORDS[0], *RECORDS[2:])]),
    "one column.csv": table([record[1:] for record in RECORDS]),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_each_record_is_a_document(saved, name):
    assert list(Corpus(saved(AS_SAVED[name], name), field="review")) == DOCUMENTS


def test_the_text_of_a_cell_is_no_header(saved):
    path = saved('review,label\nEins.,1\n"Gut.\nSiehe:\nBuch, Review, Film\nEnde",0\nDrei.,1\n')
    documents = [["Eins."], ["Gut.", "Siehe:", "Buch, Review, Film", "Ende"], ["Drei."]]
    assert list(Corpus(path, field="review")) == documents


@pytest.mark.parametrize(
    ("text", "line", "documents"),
    [
        ("review\nEins.\nreview, gut\nDrei, vier.\n", 1, [["Eins."], ["review, gut"], ["Drei, vier."]]),
        ("Review\n" + table(), 2, DOCUMENTS),
    ],
)
def test_a_lone_header_that_may_be_a_title_gets_a_warning(saved, text, line, documents):
    with pytest.warns(UserWarning, match=f"line {line} is read as the header"):
        assert list(Corpus(saved(text), field="review")) == documents


def test_the_search_for_a_header_reads_little():
    lines = iter(["a" * 600_000] * 50)
    assert not _tables.has_column(lines, "review")
    assert len(list(lines)) == 48


def test_other_names_long_cells_and_quotes_that_are_text(saved):
    assert list(Corpus(saved(table(), "part-0"), field="review", table=True)) == DOCUMENTS
    assert list(Corpus(saved("text\nOne, two\n"))) == [["One, two"]]
    assert list(Corpus(saved(table([["id", "text"], [1, "A cat.\n" * 20_000]])))) == [["A cat."] * 20_000]
    path = saved('text\tid\n"Hi\t1\nthere"\t2\n', "a.tsv")
    assert list(Corpus(path, quoted=False)) == [['"Hi'], ['there"']]
    with pytest.warns(UserWarning, match="line 2: .*quoted=False"):
        list(Corpus(path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind,body\nreview,a\n", "no column 'review'.*kind,body.*table=False"),
        ("review,review\na,b\n", "several columns"),
        ('id,review\n1,"a\nb"\n2,c,d\n', "line 4: expected 2 cells but found 3"),
        ("id,review\n1,a\nb\n", "line 3: expected 2 cells but found 1"),
        ('id,review\n1,"a\n2,b\n', "line 2: unexpected end.*quoted=False"),
    ],
)
def test_a_bad_table_is_named(saved, text, message):
    with pytest.raises(ValueError, match=rf"reviews\.csv'.*{message}"):
        list(Corpus(saved(text), field="review"))


def test_a_line_or_a_cell_past_the_limit_is_refused(saved, monkeypatch, request):
    before = csv.field_size_limit(10)
    request.addfinalizer(lambda: csv.field_size_limit(before))
    monkeypatch.setattr(_tables, "MAX_CELL", 30)
    with pytest.raises(ValueError, match="line 2 has over 30 characters"):
        list(Corpus(saved("text\n" + "a" * 31)))
    with pytest.raises(ValueError, match=r"line 2: .*up to 30 characters"):
        list(Corpus(saved('text\n"' + "a\n" * 20 + '"')))


def test_a_file_without_the_default_column_is_still_prose(saved):
    path = saved("One, two\nThree\n")
    with pytest.warns(UserWarning, match="no column 'text'.*field=.*table=False"):
        assert list(Corpus(path)) == list(Corpus(path, table=False)) == [["One, two", "Three"]]


@pytest.mark.parametrize(
    ("name", "option"),
    [("a.txt", {"field": "body"}), ("a.csv", {"lines_are_documents": True}), ("a.txt", {"quoted": False})],
)
def test_an_argument_that_does_not_apply_gets_a_warning(saved, name, option):
    with pytest.warns(UserWarning, match=f"`{next(iter(option))}` does not apply to '.*{name}'"):
        Corpus(saved("text\na\n", name), **option)


def test_a_cache_keeps_each_reading_of_a_file_apart(saved, tmp_path, tokenizer):
    text = "text\n" + "The cat sat.\n" * 30

    def entry(name, **options):
        corpus, cache = Corpus(saved(text, name), **options), tmp_path / "cache"
        data = PretrainingDataset(corpus, tokenizer, cache=cache, next_sentence=False, verbose=False)
        return data._store.entry.name

    prose = entry("a.txt")
    assert entry("a.csv", table=False) == prose
    assert len({prose, entry("a.csv"), entry("a.csv", quoted=False), entry("a.csv", language="de")}) == 4
