import gzip
import itertools
import json
import os

import numpy as np
import pytest

from keras_seqlab.data import Corpus, PretrainingDataset
from keras_seqlab.data.text import _sources

TEXT = "The cat sat. Dr. Cat sat\nThe cats sat.\n\n图书馆开门。图书馆关门！\n\nCafé.\n"
DOCUMENTS = [["The cat sat.", "Dr. Cat sat", "The cats sat."], ["图书馆开门。", "图书馆关门！"], ["Café."]]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXT.split("\n\n"))]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAVED_FORMS = {
    "crlf": ("c.txt", TEXT.replace("\n", "\r\n").encode(), "utf-8"),
    "cr": ("c.txt", TEXT.replace("\n", "\r").encode(), "utf-8"),
    "bom": ("c.txt", TEXT.encode("utf-8-sig"), "utf-8"),
    "bom on blank lines": ("c.txt", ("\ufeff\n" + TEXT.replace("\n\n", "\n\ufeff\n")).encode(), "utf-8"),
    "extra blank lines": ("c.txt", ("\n\n" + TEXT.replace("\n\n", "\n\n\n\n") + "\n\n").encode(), "utf-8"),
    "spaces in blank lines": ("c.txt", TEXT.replace("\n\n", "\n \t\u00a0\u3000\n").encode(), "utf-8"),
    "padded lines": ("c.txt", TEXT.replace("\n", " \n ").encode(), "utf-8"),
    "no final newline": ("c.txt", TEXT.rstrip().encode(), "utf-8"),
    "gzip": ("c.txt.gz", gzip.compress(TEXT.encode()), "utf-8"),
    "gb18030": ("c.txt", TEXT.encode("gb18030"), "gb18030"),
    "utf-16": ("c.txt", TEXT.encode("utf-16"), "utf-16"),
    "json lines": ("c.jsonl", JSON_LINES.encode(), "utf-8"),
    "json lines, escaped": ("c.ndjson", "\n".join(map(json.dumps, RECORDS)).encode(), "utf-8"),
    "json lines of strings": ("c.jsonl", "\n".join(json.dumps(r["text"]) for r in RECORDS).encode(), "utf-8"),
    "json lines, gzip": ("C.JSON.GZ", gzip.compress(JSON_LINES.encode()), "utf-8"),
    "json lines, windows": ("c.jsonl", JSON_LINES.replace("\n", "\r\n \r\n").encode("utf-8-sig"), "utf-8"),
    "json lines, utf-16": ("c.jsonl", JSON_LINES.encode("utf-16"), "utf-16"),
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(("name", "content", "encoding"), SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_a_file_as_people_save_it_gives_the_same_batches(tmp_path, tokenizer, name, content, encoding):
    corpus = Corpus(write(tmp_path / name, content), encoding=encoding)
    assert list(corpus) == DOCUMENTS
    clean, saved = (
        list(PretrainingDataset(source, tokenizer, sequence_length=12, batch_size=2, verbose=False))
        for source in (write(tmp_path / "clean.txt", TEXT), corpus)
    )
    np.testing.assert_equal(saved, clean)


def test_a_folder_is_read_in_order_without_hidden_entries(tmp_path):
    write(tmp_path / "b.txt", "Two")
    write(tmp_path / "a.txt", "One")
    write(tmp_path / "c" / "d.txt.gz", gzip.compress(b"Three"))
    write(tmp_path / "empty.txt", "")
    write(tmp_path / ".DS_Store", b"\0\xff")
    write(tmp_path / ".git" / "HEAD", "ref")
    assert list(Corpus(tmp_path)) == [["One"], ["Two"], ["Three"]]
    assert list(Corpus([tmp_path / "c", str(tmp_path / "a.txt")])) == [["Three"], ["One"]]
    assert list(Corpus(tmp_path / ".git")) == [["ref"]]


def test_each_string_is_one_document_and_a_generator_can_be_read_twice():
    corpus = Corpus.from_texts(text for text in ["One.\r\n\r\nTwo", " ", "Three"])
    assert list(corpus) == [["One.", "Two"], ["Three"]]
    assert list(corpus.sentences()) == [(0, "One."), (0, "Two"), (1, "Three")]


def test_records_come_from_any_iterable_which_is_read_once():
    class Stream:
        records = iter([{"body": "One"}, "Two"])

        def __iter__(self):
            return self.records

    corpus = Corpus.from_texts(Stream(), field="body")
    assert list(corpus) == list(corpus) == [["One"], ["Two"]]
    with pytest.raises(ValueError, match=r"`documents\[0\]` has no field 'text', only \['body'\]"):
        Corpus.from_texts([{"body": "One"}])
    with pytest.raises(TypeError, match=r"paths\. Received: \{'text': 'One'\}.*from_texts"):
        Corpus(itertools.repeat({"text": "One"}))  # endless, so it must be refused at the first


def test_an_iterable_that_failed_is_not_taken_up_in_the_middle():
    corpus = Corpus.from_texts(iter(["One", None, "Three"]), fingerprint="v1")
    with pytest.raises(TypeError, match=r"documents\[1\]"):
        list(corpus)
    with pytest.raises(RuntimeError, match="'v1' failed earlier"):
        list(corpus)


def test_a_json_line_is_one_document_whatever_it_holds(tmp_path):
    path = write(
        tmp_path / "wiki_00", '{"body": "One\\n\\nTwo", "text": 1}\n{"body": ""}\n{"body": "a\u2028b"}'
    )
    first, second = Corpus(path, json_lines=True, field="body")
    assert (first, " ".join(second).split()) == (["One", "Two"], ["a", "b"])
    assert list(Corpus(write(tmp_path / "c.json", "One"), json_lines=False)) == [["One"]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut of', r"line 3 is not JSON \(Unterminated string.*column 10.*cut of"),
        (b'{"text": "a"} {"text": "b"}', r"line 3 is not JSON \(Extra data"),
        (b'{\n  "text": "a"\n}', "line 3 is not JSON.*one whole object on each line"),
        (b"[" * 100_000, "line 3 is not JSON"),
        (b'{"body": "a"}', r"line 3 has no field 'text', only \['body'\].*`field=`"),
        (b'{"text": null}', "line 3, field 'text' must be a string. Received: None"),
        (b'[{"text": "a"}]', "line 3 is not a JSON object.*one whole object on each line"),
        (b'{"text": "a\\ud83d"}', "line 3, field 'text' holds half a surrogate pair"),
        (b'{"text": "caf\xe9"}', r"is not utf-8 text \(see line 3, column 14\).*encoding="),
    ],
    ids=["cut off", "two", "indented", "deep", "no field", "null", "array", "surrogate", "cp1252"],
)
def test_a_bad_json_line_is_named(tmp_path, line, message):
    with pytest.raises(ValueError, match=rf"c\.jsonl',? {message}") as caught:
        list(Corpus(write(tmp_path / "c.jsonl", b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}')))
    assert len(str(caught.value)) < 800


@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_json_line_past_the_limit_is_refused(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(_sources, "MAX_LINE", 1000)
    assert list(Corpus(write(tmp_path / "c.jsonl", f'"{"a" * 998}"{ending}'))) == [["a" * 998]]
    with pytest.raises(ValueError, match="line 1 has over 1,000 characters"):
        list(Corpus(write(tmp_path / "c.jsonl", f'"{"a" * 999}"{ending}')))


def test_a_gzip_file_without_a_byte_is_not_taken_for_an_empty_text(tmp_path):
    write(tmp_path / "a.txt", "One")
    (tmp_path / "b.jsonl.gz").touch()
    with pytest.raises(ValueError, match=r"b\.jsonl\.gz' is not a complete gzip file"):
        list(Corpus(tmp_path))


def test_lines_as_documents(tmp_path):
    corpus = Corpus(write(tmp_path / "posts.txt", "One. Two\nThree\n\nFour"), lines_are_documents=True)
    assert list(corpus) == [["One.", "Two"], ["Three"], ["Four"]]


def test_no_sentence_ends_inside_a_run_of_ascii():
    text = " It weighs 0 @.@ 7 kg . See example.org/?Id=1 now . "
    assert list(Corpus.from_texts([text])) == [["It weighs 0 @.@ 7 kg .", "See example.org/?Id=1 now ."]]


@pytest.mark.parametrize(("sentence", "gap"), [("Dr. Cat sat on it.", " "), ("图书馆开门了。", "")])
def test_a_very_long_line_keeps_its_sentences(sentence, gap):
    assert list(Corpus.from_texts([gap.join([sentence] * 5000)])) == [[sentence] * 5000]


def test_a_very_long_line_without_punctuation_is_broken_between_words():
    words = [f"w{number}" for number in range(20_000)]
    (sentences,) = Corpus.from_texts([" ".join(words)])
    assert max(map(len, sentences)) < 20_000
    assert [word for sentence in sentences for word in sentence.split()] == words


@pytest.mark.parametrize(
    "content", [TEXT.encode("gb18030"), TEXT.encode("utf-16"), "Cat".encode("utf-16-le"), gzip.compress(b"a")]
)
def test_a_file_that_is_not_utf8_is_named_with_the_remedy(tmp_path, content):
    with pytest.raises(ValueError, match=r"old\.txt' is not utf-8 text.*encoding="):
        list(Corpus(write(tmp_path / "old.txt", content)))


@pytest.mark.parametrize("content", [TEXT.encode(), gzip.compress(TEXT.encode())[:-12]])
def test_a_broken_gzip_file_is_named(tmp_path, content):
    with pytest.raises(ValueError, match=r"c\.gz' is not a complete gzip file"):
        list(Corpus(write(tmp_path / "c.gz", content)))


@pytest.mark.parametrize("source", ["missing.txt", "", "The cat sat. " * 500, ["The cat.", "A dog."], "a\0b"])
def test_a_string_that_is_no_path_points_to_from_texts(source):
    with pytest.raises(FileNotFoundError, match=r"No file or folder.*from_texts") as caught:
        Corpus(source)
    assert len(str(caught.value)) < 400


def test_an_empty_corpus_is_refused(tmp_path):
    for source in (tmp_path, []):
        with pytest.raises(ValueError, match="has no files"):
            Corpus(source)
    with pytest.raises(ValueError, match=r"blank\.txt' is empty or blank"):
        list(Corpus(write(tmp_path / "blank.txt", "\ufeff \n\n")))
    with pytest.raises(ValueError, match=r"`documents` is empty.*used up"):
        Corpus.from_texts(iter([]))


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(ValueError, match="Unknown `encoding`: 'utf-9'"):
        Corpus(tmp_path, encoding="utf-9")
    with pytest.raises(TypeError, match="Received: None"):
        Corpus(None)
    with pytest.raises(ValueError, match="pipe or a device"):
        Corpus(os.devnull)
    with pytest.raises(TypeError, match=r"list of strings\. Received: 'One text'"):
        Corpus.from_texts("One text")
    with pytest.raises(TypeError, match=r"Received a dict.*one split or column"):
        Corpus.from_texts({"train": ["One text"]})
    with pytest.raises(TypeError, match=r"`documents\[1\]` must be a string. Received: nan"):
        Corpus.from_texts(["One", float("nan")])


def test_wikitext_is_read_as_it_is(data_dir):
    path = data_dir / "wikitext-2-raw" / "wiki.valid.raw"
    documents = list(Corpus(path))
    assert documents[0] == ["= Homarus gammarus ="]
    assert documents[1][0].endswith("parts of the Black Sea .")
    read = "".join(sentence for document in documents for sentence in document)
    assert "".join(read.split()) == "".join(path.read_text(encoding="utf-8").split())


def test_a_file_and_the_links_to_it_are_read_once(tmp_path):
    path = write(tmp_path / "b.jsonl", '"One"')
    (tmp_path / "a").symlink_to(path)
    (tmp_path / "c.jsonl").hardlink_to(path)
    write(tmp_path / "d" / "e.txt", "Two")
    (tmp_path / "d" / "cycle").symlink_to(tmp_path)
    (tmp_path / "f").symlink_to(tmp_path / "d")
    assert list(Corpus(tmp_path)) == [["One"], ["Two"]]
    assert list(Corpus([tmp_path / "a", path])) == [["One"]]
    assert list(Corpus([path, path])) == [["One"], ["One"]]


@pytest.mark.parametrize(
    ("language", "gap", "sentences"),
    [
        ("en", " ", ["राम घर गया।", "सीता आई॥", "क्या हुआ?"]),
        ("en", " ", ["비가 온다.", "우리는 집에 있다!", "그래?"]),
        ("en", " ", ["هل أنت بخير؟", "نعم، أنا بخير.", "شكرا"]),
        ("ja", "", ["雨が降った。", "「家に帰ろう。」と言った。", "本当？"]),
        ("th", " ", ["ฝนตกหนักมาก ๆ ในปี พ.ศ. 2560 ที่ผ่านมา", "เราอยู่บ้าน"]),
        ("de", " ", ["Am 3. Oktober kam Dr. Müller bzw. Frau Meier.", "Es regnete."]),
    ],
    ids=["Hindi", "Korean", "Arabic", "Japanese", "Thai", "German"],
)
def test_sentences_in_other_languages(tmp_path, language, gap, sentences):
    text = gap.join(sentences)
    assert list(Corpus.from_texts([text], language=language)) == [sentences]
    assert list(Corpus(write(tmp_path / "c.txt", text), language=language)) == [sentences]


@pytest.mark.parametrize("language", ["jp", "deu", "tha"])
def test_a_language_without_rules_gets_a_warning(tmp_path, language):
    with pytest.warns(UserWarning, match=f"'{language}' has no rules.* de .* ja .* th "):
        Corpus(write(tmp_path / "c.txt", "a"), language=language)
