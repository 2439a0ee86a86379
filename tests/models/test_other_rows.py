"""A tokenizer with RoBERTa's rows and SentencePiece's word starts serves every job."""

import numpy as np
import pytest
import tokenizers
from tokenizers import pre_tokenizers, processors

import keras_seqlab as ksl
from keras_seqlab import _inference
from keras_seqlab.data.tokenizers.base import Tokenizer
from tests.helpers import randomize

SPECIAL = {
    "cls_token": "<s>",
    "pad_token": "<pad>",
    "sep_token": "</s>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}
TOKENS = [*SPECIAL.values(), "▁cat", "▁dog", "▁purr", "▁who", "s", "ing"]
S, PAD, END, _, MASK, CAT, DOG, PURR, WHO, PLURAL, ING = range(len(TOKENS))


class RobertaLike(Tokenizer):
    def __init__(self):
        pipeline = tokenizers.Tokenizer(tokenizers.models.Unigram([(token, -1.0) for token in TOKENS], 3))
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        pipeline.pre_tokenizer = pre_tokenizers.Sequence(steps)
        pipeline.post_processor = processors.RobertaProcessing(("</s>", END), ("<s>", S), trim_offsets=False)
        self._adopt(pipeline, SPECIAL)


TOKENIZER = RobertaLike()


def encoder():
    return ksl.models.BertEncoder(len(TOKENS), 1, 2, 8, 8, max_sequence_length=9, num_segments=1)


def test_rows_equal_those_of_the_saved_pipeline(tmp_path):
    TOKENIZER.save_pretrained(tmp_path)
    peer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    peer.enable_padding(length=8, pad_id=PAD)
    peer.enable_truncation(8)
    texts, pairs = ["who", "cats dogs"], ["dog", "purring cats"]
    for given in [texts], [texts, pairs]:
        x = TOKENIZER(*given, sequence_length=8, truncate=True)
        wanted = [peer.encode(*row) for row in zip(*given, strict=True)]
        assert x["token_ids"].tolist() == [row.ids for row in wanted]
        assert x["segment_ids"].tolist() == [row.type_ids for row in wanted]
        assert x["padding_mask"].tolist() == [row.attention_mask for row in wanted]


def test_a_pair_is_classified_with_one_segment_embedding():
    model = ksl.models.BertClassifier(encoder(), 2)
    randomize(model)
    row = [S, CAT, PLURAL, DOG, END, END, PURR, ING, END]
    logits = model.predict_on_batch({"token_ids": np.array([row])})[0]
    label = model.classify("cats dogs", TOKENIZER, pairs="purring cats", truncate=True)
    assert label.name == model.labels[logits.argmax()]
    assert label.probability == pytest.approx(np.exp(logits.max()) / np.exp(logits).sum(), abs=1e-5)


def test_words_are_tagged_across_windows(monkeypatch):
    monkeypatch.setattr(_inference, "outputs", lambda _, x: np.eye(len(TOKENS))[x["token_ids"]])
    tags = ksl.models.BertTagger(encoder(), labels=TOKENS).tag([["cats", "purring", "dog"] * 4], TOKENIZER)
    assert tags == [["▁cat", "▁purr", "▁dog"] * 4]


def test_an_answer_is_found_and_taught_across_windows(monkeypatch):
    def outputs(_, x):
        return {"start": 9.0 * (x["token_ids"] == PURR), "end": 9.0 * (x["token_ids"] == ING)}

    monkeypatch.setattr(_inference, "outputs", outputs)
    model, passage = ksl.models.BertSpanExtractor(encoder()), "cats dogs dog purring cats"
    answer = model.answer("who", passage, TOKENIZER)
    assert (answer.text, answer.start, answer.stop) == ("purring", 14, 21)
    x, y = model.make_dataset(["who"], [passage], [(14, 21)], TOKENIZER)[0]
    assert x["token_ids"][:, :4].tolist() == [[S, WHO, END, END]] * 4
    taught = {(row[i], row[j]) for row, i, j in zip(x["token_ids"], y["start"], y["end"], strict=True)}
    assert taught == {(S, S), (PURR, ING)}


@pytest.mark.parametrize("packed", [False, True])
def test_pretraining_rows_follow_the_template_and_mask_whole_words(packed, tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_text("\n\n".join("cats purring\ndogs purring\n" * (1 + n % 3) for n in range(12)))
    options = {"sequence_length": 26, "mask_rate": 0.3, "whole_words": True, "packed": packed}
    x, y, weights = ksl.data.PretrainingDataset(path, TOKENIZER, verbose=False, **options)[0]
    assert not x["segment_ids"].any()
    assert (x["token_ids"][~x["padding_mask"]] == PAD).all()
    ids, chosen = x["token_ids"].copy(), weights["mlm"] > 0
    places = chosen.nonzero()[0], x["mask_positions"][chosen]
    ids[places] = y["mlm"][chosen]
    special = ids[np.isin(ids, (S, END)) & chosen.any(axis=1, keepdims=True)]
    assert special.tolist() == [S, END, END, END] * int(weights["nsp"].sum())
    assert set(map(tuple, y["mlm"][chosen].reshape(-1, 2))) == {(CAT, PLURAL), (DOG, PLURAL), (PURR, ING)}
    assert (np.diff(places[1].reshape(-1, 2)) == 1).all()
