import gzip
import os

import numpy as np
import pytest

from keras_seqlab.data import Corpus, PretrainingDataset

TEXT = "The cat sat. Dr. Cat sat\nThe cats sat.\n\n图书馆开门。图书馆关门！\n\nCafé.\n"
DOCUMENTS = [["The cat sat.", "Dr. Cat sat", "The cats sat."], ["图书馆开门。", "图书馆关门！"], ["Café."]]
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
    with pytest.raises(ValueError, match=r"c\.gz' is not a whole gzip file"):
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
    with pytest.raises(ValueError, match="0 strings is empty"):
        list(Corpus.from_texts([]))


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(ValueError, match="Unknown `encoding`: 'utf-9'"):
        Corpus(tmp_path, encoding="utf-9")
    with pytest.raises(TypeError, match="Received: None"):
        Corpus(None)
    with pytest.raises(ValueError, match="pipe or a device"):
        Corpus(os.devnull)
    with pytest.raises(TypeError, match=r"list of strings\. Received: 'One text'"):
        Corpus.from_texts("One text")
    with pytest.raises(TypeError, match=r"`documents\[1\]` must be a string. Received: nan"):
        Corpus.from_texts(["One", float("nan")])


def test_wikitext_is_read_as_it_is(data_dir):
    path = data_dir / "wikitext-2-raw" / "wiki.valid.raw"
    documents = list(Corpus(path))
    assert documents[0] == ["= Homarus gammarus ="]
    assert documents[1][0].endswith("parts of the Black Sea .")
    read = "".join(sentence for document in documents for sentence in document)
    assert "".join(read.split()) == "".join(path.read_text(encoding="utf-8").split())
