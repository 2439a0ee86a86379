import functools
import gc
import gzip
import math
import pickle
import sys
import tracemalloc

import keras
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from keras_seqlab.callbacks import LabellingMetrics
from keras_seqlab.data import BucketedDataset
from keras_seqlab.decoding import CTCDecoder, ctc_beam_search
from keras_seqlab.decoding._ctc import paths
from keras_seqlab.losses import CTC
from keras_seqlab.metrics import label_error_rate
from tests.helpers import MASK, assert_close, masked, normal, with_filler
from tests.reference import ctc as reference

pytestmark = pytest.mark.filterwarnings("ignore:The text leaves out words")

LABELS = ["<blank>", " ", "a", "b"]
WORDS = ["a", "ab", "aa", "bab", "b"]
NGRAMS = {
    ("<unk>",): (-1.5, 0),
    ("<s>",): (-99, -0.3),
    ("</s>",): (-0.9, 0),
    ("a",): (-0.6, -0.4),
    ("ab",): (-0.8, -0.2),
    ("b",): (-1.2, -0.1),
    ("bab",): (-1.9, 0),
    ("<s>", "a"): (-0.3, -0.25),
    ("a", "b"): (-0.2, -0.15),
    ("ab", "</s>"): (-0.1, 0),
    ("b", "a"): (-0.5, 0),
    ("<s>", "a", "b"): (-0.05, 0),
    ("a", "b", "a"): (-0.1, 0),
}
ENGLISH = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONIHSRDLUMWCFGYPBVK'XJQZ"]  # wav2vec2's


def arpa(ngrams=NGRAMS, case=str):
    orders = range(1, max(map(len, ngrams)) + 1)
    lines = ["\\data\\", *(f"ngram {n}={sum(len(words) == n for words in ngrams)}" for n in orders)]
    for n in orders:
        lines += ["", f"\\{n}-grams:"]
        for words, (score, back_off) in ngrams.items():
            text = " ".join(word if "<" in word else case(word) for word in words)
            lines += [f"{score}\t{text}" + f"\t{back_off}" * bool(back_off)] * (len(words) == n)
    return "\n".join([*lines, "", "\\end\\", ""])


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "3gram.arpa").write_text(arpa())
    return path


def saying(labels, *frames):
    """Logits of one sequence. A frame is a label, or a dictionary of the labels that stand out."""
    logits = np.zeros((1, len(frames), len(labels)))
    for row, frame in zip(logits[0], frames, strict=True):
        for label, value in frame.items() if isinstance(frame, dict) else [(frame, 12)]:
            row[labels.index(label)] = value
    return logits


def scores(decoder, logits, n_best=32):
    return {one.text: one.score for one in decoder(logits, n_best=n_best, return_details=True)[0]}


def assert_same(found, wanted):
    assert list(found) == sorted(wanted, key=wanted.get, reverse=True)
    assert_close(list(found.values()), [wanted[text] for text in found])


@pytest.mark.parametrize("hotwords", [{}, {"ba": 2.0, "a b": 1.5, "a b a": 0.7, "b": -0.4}], ids=["", "hot"])
@pytest.mark.parametrize("weight", [None, 0.7])
@pytest.mark.parametrize("lexicon", [None, WORDS], ids=["open", "closed"])
@pytest.mark.parametrize(
    "labels",
    [LABELS, ["<blank>", "▁a", "▁", "b", "ab"], ["", "a", "ab", "b", "ba"]],
    ids=["a", "sub", "word"],
)
def test_a_wide_beam_ranks_every_text_as_enumeration_does(model, labels, lexicon, weight, hotwords):
    logits = normal(1, 9 - len(labels), len(labels), seed=len(hotwords))
    written = [label.replace("▁", " ") if labels[0] else f" {label}" for label in labels]
    spellable = {"▁a": {"a", "ab", "b", "bab"}, "a": {"a", "ab", "b", "ba"}}.get(labels[1], {*WORDS, "ba"})
    lexicon = lexicon and [word for word in lexicon if word in spellable]
    hotwords = {phrase: bonus for phrase, bonus in hotwords.items() if set(phrase.split()) <= spellable}
    listed = {*(lexicon or [words[0] for words in NGRAMS]), *" ".join(hotwords).split()}
    wanted = {}
    for text, probability in reference.texts(logits[0], written).items():
        words = text.split()
        if lexicon and not set(words) <= listed:
            continue
        wanted[text] = math.log(probability) + 0.3 * len(words)
        for phrase, bonus in hotwords.items():
            wanted[text] += bonus * sum(f" {text} ".startswith(f" {phrase} ", at) for at in range(len(text)))
        if weight:
            unknown_letters = sum(len(word) for word in words if word not in listed)
            log_probability = math.log(10) * reference.sentence_log10(NGRAMS, words)
            wanted[text] += weight * (log_probability - unknown_letters * math.log(3))
    options = {"language_model": model, "language_model_weight": weight} if weight else {}
    decoder = CTCDecoder(labels, lexicon=lexicon, hotwords=hotwords, word_bonus=0.3, num_beams=999, **options)
    assert_same(scores(decoder, logits, 999), wanted)


def test_word_times_are_those_of_the_best_alignment():
    logits = 2 * normal(1, 6, 4)
    best = {}
    for _, spans in sorted(reference.paths(logits[0])):
        words = [[]]
        for label, start, stop in spans:
            words += [[]] * (label == 1)
            words[-1] = words[-1] + [(LABELS[label], start, stop)] * (label != 1)
        times = [("".join(span[0] for span in word), word[0][1], word[-1][2]) for word in words if word]
        best[" ".join(text for text, _, _ in times)] = times
    (found,) = CTCDecoder(LABELS, num_beams=999)(logits, n_best=999, return_details=True)
    assert {one.text: [(word.text, word.start, word.stop) for word in one.words] for one in found} == best


def test_a_confidence_is_the_probability_of_the_word_between_its_neighbours():
    logits = normal(1, 8, 4) + saying(LABELS, *" ab", {" ": 30}, *"bba", "<blank>") / 4
    (found,) = CTCDecoder(LABELS)(logits, return_details=True)
    wanted = [reference.texts(logits[0, :3], LABELS)["ab"], reference.texts(logits[0, 3:], LABELS)["ba"]]
    assert_close([word.confidence for word in found.words], wanted)
    (found,) = CTCDecoder(LABELS, lexicon=["a"])(saying(LABELS, *"ab"), return_details=True)
    assert (found.text, found.words[0].confidence < 1e-4) == ("a", True)  # a letter was left out


def test_words_without_a_separator_share_the_frames_between_them():
    labels = ["<blank>", "▁a", "▁b"]
    logits = normal(1, 6, 3) / 4 + saying(labels, "▁a", *["<blank>"] * 4, "▁b") / 4
    (found,) = CTCDecoder(labels)(logits, return_details=True)
    first, second = (reference.texts(half, ["", " a", " b"]) for half in np.split(logits[0], 2))
    assert_close([word.confidence for word in found.words], [first["a"], second["b"]])


def test_a_very_rare_word_keeps_its_own_probability(model):
    model.write_text(arpa(ngrams := NGRAMS | {("ab",): (-14, -0.2)}))
    decoder = CTCDecoder(LABELS, language_model=model, language_model_weight=1, word_bonus=0, num_beams=99)
    logits = normal(1, 2, 4)
    wanted = math.log(
        reference.texts(logits[0], LABELS)["ab"] * 10 ** reference.sentence_log10(ngrams, ["ab"])
    )
    assert_close(scores(decoder, logits)["ab"], wanted)


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_gives_what_the_whole_gives(model, seed):
    rng = np.random.default_rng(seed)
    logits, mask = 3 * rng.normal(size=(2, 60, 4)), rng.random((2, 60)) < 0.9
    decoder = CTCDecoder(LABELS, lexicon=WORDS if seed % 2 else None, language_model=model, num_beams=4)
    stream, start = decoder.stream(n_best=2, return_details=True), 0
    for stop in [0, *np.sort(rng.integers(60, size=20)), 60]:
        stream(logits[:, start:stop], mask[:, start:stop])
        start = stop
    assert stream.finish() == decoder(logits, mask, n_best=2, return_details=True)
    assert stream.finish() == []


@pytest.mark.parametrize("labels", [LABELS, ["", "▁a", "▁", "b"], ["", "a", "ab", "b"], "_abc"], ids=str)
@pytest.mark.parametrize("lexicon", [None, ["ab", "a"]])
def test_the_text_so_far_does_not_depend_on_the_chunks(labels, lexicon):
    logits, decoder = 2 * normal(1, 30, 4), CTCDecoder(labels, lexicon=lexicon, num_beams=4)
    stream = decoder.stream()
    for frame in range(30):
        assert stream(logits[:, frame : frame + 1]) == decoder.stream()(logits[:, : frame + 1])


def test_sequences_of_a_stream_end_alone_and_a_bad_chunk_changes_nothing():
    stream = CTCDecoder(LABELS).stream()
    chunk = np.concatenate([saying(LABELS, "a"), saying(LABELS, "b")])
    assert stream(chunk) == ["a", "b"]
    for bad, message in (chunk[:1], "holds 2 sequences"), (chunk * [[[1]], [[np.nan]]], "NaN"):
        with pytest.raises(ValueError, match=message):
            stream(bad)
    with pytest.raises(ValueError, match="indices among this stream's 2"):
        stream.finish([2])
    assert stream.finish([1]) == ["b"]
    assert stream(chunk[::-1]) == ["ab", "a"]
    assert (stream.finish([True, False]), stream.finish()) == (["ab"], ["", "a"])
    assert stream(np.ma.masked_array(chunk, chunk * 0 + [[[0]], [[1]]])) == ["a", ""]
    stream.reset(0)
    assert stream(chunk[:, :0]) == ["", ""]


def test_masks_probabilities_and_the_blanks_place_change_nothing():
    logits, decoder = normal(*MASK.shape, 4), CTCDecoder(LABELS, lexicon=WORDS)
    wanted = decoder([row[real] for row, real in zip(logits, MASK, strict=True)], return_details=True)
    assert (wanted[-1].text, wanted[-1].words) == ("", [])
    assert decoder(masked(with_filler(logits, MASK), MASK), return_details=True) == wanted
    last = CTCDecoder([*LABELS[1:], "_"], lexicon=WORDS, blank_index=-1)
    assert last(np.roll(logits, -1, axis=-1), MASK, return_details=True) == wanted
    assert decoder(softmax(logits, axis=-1), MASK) == [one.text for one in wanted]


@pytest.mark.parametrize("num_beams", [1, 2, 8])
def test_a_narrow_beam_ends_on_whole_words(num_beams):
    decoder = CTCDecoder(LABELS, lexicon=["ababab", "b"], num_beams=num_beams)
    for logits in saying(LABELS, *"abab"), np.eye(4)[[[2, 3, 2]]], 4 * normal(9, 20, 4):
        assert set(" ".join(decoder(logits)).split()) <= {"ababab", "b"}


def test_old_doubts_do_not_fill_the_beam():
    labels = ["<blank>", " ", *"abcd"]
    doubt, plain = [{"a": 12, "b": 11.99}, " "], [*"cd cd cd cd cd "]
    logits = saying(labels, *(doubt + plain) * 6, {"c": 12, "d": 11}, "a", "b")
    decoder = CTCDecoder(labels, lexicon=["a", "b", "cd", "ca", "dab"], num_beams=4)
    assert decoder(logits)[0].endswith(" dab")


def test_a_favoured_word_survives_a_narrow_beam():
    logits = saying(ENGLISH, *({heard: 12, meant: 11} for heard, meant in zip("CARUZ", "KERAS", strict=True)))
    assert CTCDecoder(ENGLISH, num_beams=2)(logits) == ["CARUZ"]
    assert CTCDecoder(ENGLISH, num_beams=2, hotwords=["Keras"], hotword_bonus=6)(logits) == ["KERAS"]
    assert CTCDecoder(ENGLISH, lexicon=["cars"], hotwords=["Keras"])(logits) == ["Keras"]


@pytest.mark.filterwarnings("error")
def test_words_that_go_missing_are_reported_until_a_bonus_is_chosen():
    words, misheard = ["one", "five", "today"], saying(ENGLISH, *"ONE|BBYY|ONE")
    decoder = CTCDecoder(ENGLISH, lexicon=words)
    with pytest.warns(UserWarning, match="leaves out words .* `word_bonus`"):
        assert decoder(misheard[:, 4:7]) == [""]
    stream = decoder.stream()
    for frame in np.split(saying(ENGLISH, *"ONE|BY|ONE"), 10, axis=1):
        stream(frame)
    with pytest.warns(UserWarning, match="leaves out words"):
        assert stream.finish() == ["one one"]
    assert decoder(saying(ENGLISH, *"TO|DAY|FIVVES")) == ["today five"]
    assert decoder(saying(ENGLISH, "<pad>", "|")) == [""]
    doubtful = np.array([[[0.3, 0.4, 0.3], [0.3, 0.34, 0.36]]])  # greedy decoding gives "yes no"
    assert CTCDecoder(["", "yes", "no"], lexicon=["yes", "no"])(doubtful) == ["yes"]
    assert CTCDecoder(ENGLISH, lexicon=words, word_bonus=0)(misheard[:, 4:7]) == [""]
    assert CTCDecoder(ENGLISH, lexicon=words, word_bonus=10)(misheard[:, 4:7]) == ["one"]


def test_a_dataset_gives_a_decoders_texts_and_a_callback_names_the_remedy():
    rows = [saying(LABELS, *text)[0].astype("float32") for text in ("ab a", " ", "b")]
    data = BucketedDataset(rows, [list("ab"), ["a"], ["b"]], labels=LABELS, lengths=1)
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.Masking()])
    model.compile(loss=CTC())
    assert data.predict(model, decode=CTCDecoder(LABELS)) == ["ab a", "", "b"]
    with pytest.raises(TypeError, match="`CTCDecoder` gives text"):
        LabellingMetrics(data, [label_error_rate], decode=CTCDecoder(LABELS))


def test_the_labels_of_wav2vec2():
    logits = saying(ENGLISH, "<s>", *"|IT'S||", "<unk>", *"AL", "</s>", *"L|")
    by_name = {name: ENGLISH.index(name) for name in sorted(ENGLISH)}
    assert CTCDecoder(ENGLISH)(logits) == CTCDecoder(by_name)(logits) == ["IT'S ALL"]
    assert CTCDecoder(ENGLISH, lexicon=["It’s\n", "all", ""])(logits) == ["It’s all"]


@pytest.mark.parametrize(
    ("labels", "options", "wanted"),
    [
        (["[PAD]", "play", "##ing", "on"], {}, "playing on"),
        (["<blk>", "▁a", "|", "▁b"], {}, "a| b"),
        (["<blank>", "yes", "no", "a"], {}, "yes no a"),
        ("_123", {}, "123"),
        ("_北京人", {"separator": ""}, "北 京 人"),
        ("_a/b", {"separator": "/"}, "a b"),
        ("_e\u0301s", {"lexicon": ["ÉS"]}, "ÉS"),
        ("_e\u0301s", {}, "és"),
    ],
)
def test_kinds_of_labels(labels, options, wanted):
    assert CTCDecoder(labels, **options)(9 * np.eye(4)[[[1, 2, 3]]]) == [wanted]


@pytest.mark.parametrize("of_labels", [str.lower, str.upper])
@pytest.mark.parametrize("of_model", [str.lower, str.upper])
@pytest.mark.parametrize("of_lexicon", [None, str.lower, str.upper, str.title])
def test_letter_case_changes_no_score(model, of_labels, of_model, of_lexicon):
    logits, lexicon = normal(1, 6, 4), of_lexicon and WORDS
    wanted = scores(CTCDecoder(LABELS, lexicon=lexicon, language_model=model, hotwords=["bb"]), logits)
    model.write_text(arpa(case=of_model))
    decoder = CTCDecoder(
        list(map(of_labels, LABELS)),
        lexicon=lexicon and map(of_lexicon, lexicon),
        language_model=model,
        hotwords=[(of_lexicon or str.title)("bb")],
    )
    assert_same(scores(decoder, logits), {(of_lexicon or of_labels)(text): x for text, x in wanted.items()})


def test_labels_with_both_cases_may_add_capitals(model):
    labels = [*LABELS, "A", "B"]
    logits = saying(labels, *"Ab AB ", {"b": 12, "B": 11}, "a")
    assert CTCDecoder(labels, lexicon=["ab", "Ba"])(logits) == ["Ab AB Ba"]
    assert CTCDecoder(labels, lexicon=["AB", "BA"])(logits) == ["AB AB BA"]
    for case in str.lower, str.upper:
        model.write_text(arpa(case=case))
        (found,) = CTCDecoder(labels, language_model=model)(saying(labels, *"Ab a"), return_details=True)
        wanted = 0.5 * math.log(10) * reference.sentence_log10(NGRAMS, ["ab", "a"])
        assert (found.text, found.score - found.log_probability) == ("Ab a", pytest.approx(wanted))


SAVED = {
    "crlf.arpa": arpa().replace("\n", "\r\n").encode(),
    "bom.arpa": arpa().encode("utf-8-sig"),
    "spaces.lm": ("Made by a toolkit\n\n" + arpa().replace("\t", " ")).encode(),
    "zipped.arpa.gz": gzip.compress(arpa().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_arpa_files_as_toolkits_save_them(model, tmp_path, capfd, name):
    (tmp_path / name).write_bytes(SAVED[name])
    decoder, logits = CTCDecoder(LABELS, language_model=str(tmp_path / name)), normal(1, 6, 4)
    wanted = scores(CTCDecoder(LABELS, language_model=model), logits)
    assert scores(decoder, logits) == scores(pickle.loads(pickle.dumps(decoder)), logits) == wanted
    assert capfd.readouterr() == ("", "")


def test_a_model_of_single_words_without_an_unknown_one(model):
    model.write_text(arpa({("<s>",): (-99, 0), ("</s>",): (-0.5, 0), ("a",): (-0.25, 0)}))
    decoder = CTCDecoder(LABELS, language_model=model, language_model_weight=1, hotwords={"b": 25})
    (found,) = decoder(saying(LABELS, *"a b"), return_details=True)
    assert (found.text, found.score - found.log_probability) == (
        "a b",
        pytest.approx(25 - 10.75 * math.log(10)),
    )


def test_a_lexicon_file(tmp_path):
    (tmp_path / "words.txt").write_bytes("ab \r\n\r\nb\r\n".encode("utf-8-sig"))
    assert CTCDecoder(LABELS, lexicon=tmp_path / "words.txt")(saying(LABELS, *"ab b")) == ["ab b"]


def test_words_that_play_no_part_are_named(model):
    with pytest.warns(UserWarning, match=r"cannot spell 2 of the 3 words.*\['a-b', 'c'\]"):
        CTCDecoder(LABELS, lexicon=["a", "a-b", "c"])
    with pytest.warns(UserWarning, match=r"`language_model` lacks 2 of the 3 words.*\['aa', 'bb'\]"):
        CTCDecoder(LABELS, lexicon=["a", "aa", "bb"], language_model=model)


class Table(list):
    """Like a pandas table, it has two axes and yields the names of its columns."""

    ndim = 2


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ("ab ", {}, "must name the blank"),
        (["|", "a", "[UNK]", "[PAD]"], {}, "pass `blank_index=3`"),
        ({"_", "a"}, {}, "in order of id"),
        ({"_": 0, "a": 2}, {}, "without a gap"),
        ("_aa", {}, r"repeats \['a'\]"),
        (["_", "Ġthe"], {}, "decoded text"),
        ("_abcd", {}, "has 4 classes, but `labels` has 5"),
        (LABELS, {"separator": "|"}, "none of the labels"),
        (LABELS, {"lexicon": ["xy"]}, "spell no word of `lexicon`"),
        (LABELS, {"lexicon": []}, "spell no word of `lexicon`"),
        (LABELS, {"lexicon": ["ab A B"]}, "not one word"),
        (LABELS, {"lexicon": {"ab": ["A", "B"]}}, "no pronunciations"),
        (LABELS, {"lexicon": Table(["ab"])}, "must be a list of strings"),
        (LABELS, {"lexicon": "a b"}, "no file 'a b'"),
        (LABELS, {"hotwords": "ab"}, "list of strings"),
        (LABELS, {"hotwords": ["a b2"]}, "`hotwords` has 'b2'"),
        ("_abc", {"hotwords": ["ab"]}, "none of the labels ends a word"),
        (LABELS, {"word_bonus": math.nan}, "finite"),
        (LABELS, {"language_model_weight": -1}, "negative"),
        (LABELS, {"language_model": "missing.arpa"}, "missing.arpa"),
        (LABELS, {"num_beams": 0}, "`num_beams`"),
    ],
)
def test_bad_arguments_are_named(labels, options, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        CTCDecoder(labels, **options)(normal(1, 2, 4))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nab\n", "no line '.1-grams:'"),
        (arpa()[:80], "ends among the 1-grams"),
        (arpa()[:-30], "not a complete n-gram model"),
        (arpa(case=lambda word: f"{word}я"), "spell no word of `language_model`"),
    ],
)
def test_a_bad_language_model_is_named(model, text, message):
    model.write_text(text, "utf-8")
    with pytest.raises(ValueError, match=message):
        CTCDecoder(LABELS, language_model=model)


def test_a_missing_extra_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "kenlm", None)
    with pytest.raises(ImportError, match=r"keras-seqlab\[ngrams\]"):
        CTCDecoder(LABELS, language_model=model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "decode",
    [functools.partial(ctc_beam_search, num_beams=1), CTCDecoder(LABELS, num_beams=1)],
    ids=["labels", "text"],
)
def test_memory_is_linear_in_the_frames(decode, monkeypatch):
    """With more beams it varies by a bounded factor, with how long ago they parted."""
    monkeypatch.setattr(paths, "_BLOCK", 32)
    peaks = []
    for frames in 600, 2400:
        logits = log_softmax(4 * normal(1, frames, 4), axis=-1)
        gc.collect()  # empties Python's free lists, whose reuse would not be counted
        tracemalloc.start()
        decode(logits, return_details=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 4.4 * peaks[0]
