"""Published checkpoints, which download from the Hugging Face Hub on first use."""

import json
import re

import numpy as np
import pytest
import transformers

import keras_seqlab as ksl
from keras_seqlab.models import BertClassifier, BertEncoder, BertPretrainer, BertSpanExtractor, BertTagger
from tests.helpers import array, promising, run_python
from tests.models.peers import load_quietly, reopen, run_peer

pytestmark = pytest.mark.slow

TEXTS = ["Ada Lovelace left Zürich.", "图书馆 [MASK]"]
PAIRS = ["Who left? " + " ".join(f"Train {n} goes to Paris at noon." for n in range(12)), "Unbelievable"]
# Our class, its counterpart, and the head's outputs under our names and theirs
PRETRAINER = (
    BertPretrainer,
    "AutoModelForPreTraining",
    {"mlm": "prediction_logits", "nsp": "seq_relationship_logits"},
)
MASKED_LM = (BertPretrainer, "AutoModelForMaskedLM", {"mlm": "logits"})
CLASSIFIER = (BertClassifier, "AutoModelForSequenceClassification", {"logits": "logits"})
PUBLISHED = {
    "google-bert/bert-base-uncased": PRETRAINER,
    "google-bert/bert-base-multilingual-cased": PRETRAINER,
    "dslim/bert-base-NER": (BertTagger, "AutoModelForTokenClassification", {"logits": "logits"}),
    "sentence-transformers/all-MiniLM-L6-v2": (BertEncoder, "AutoModel", {"pooled_output": "pooler_output"}),
    "google/bert_uncased_L-2_H-128_A-2": PRETRAINER,
    "cross-encoder/ms-marco-MiniLM-L6-v2": CLASSIFIER,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": CLASSIFIER,
    "FacebookAI/roberta-base": MASKED_LM,
    "FacebookAI/xlm-roberta-base": MASKED_LM,
    "sentence-transformers/all-mpnet-base-v2": (BertEncoder, "AutoModel", {"pooled_output": "pooler_output"}),
}


@pytest.mark.parametrize("name", promising(PUBLISHED, "sentence-transformers/all-MiniLM-L6-v2"))
def test_outputs_equal_transformers_and_again_after_export(name, tmp_path):
    kind, auto_class, names = PUBLISHED[name]
    tokenizer, model = ksl.data.Tokenizer.from_pretrained(name), kind.from_pretrained(name)
    assert all("pooler" in weight for weight in model.loading_report.fresh)
    assert not model.loading_report.unused
    x = tokenizer(TEXTS, PAIRS)
    ours = model.predict_on_batch(x)
    ours = ours if isinstance(ours, dict) else {"logits": ours}
    if kind is not BertEncoder:
        ours["sequence_output"] = model.encoder(x)["sequence_output"]

    original = getattr(transformers, auto_class).from_pretrained(name).eval()
    for source, peer in (
        (name, original),
        (tmp_path, reopen(model, tmp_path, auto_class, tokenizer=tokenizer)),
    ):
        ids = transformers.AutoTokenizer.from_pretrained(source)(TEXTS, PAIRS, padding=True)["input_ids"]
        assert x["token_ids"].tolist() == ids
        assert peer.config.id2label == original.config.id2label
        theirs = run_peer(peer, x, output_hidden_states=True)
        expected = {key: theirs[other] for key, other in names.items()}
        for key, values in (expected | {"sequence_output": theirs.hidden_states[-1]}).items():
            error = np.abs(array(ours[key]) - values.numpy())
            largest = (error[x["padding_mask"]] if error.ndim == 3 else error).max()
            print(f"{name}, {'published' if peer is original else 'exported'}, {key}: {largest:.1e}")
            assert largest < (1e-3 if key == "mlm" else 1e-4)
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its last folders


def test_modernbert_is_as_near_to_transformers_as_that_is_to_itself():
    """Its hidden states reach 36,000, so float32 alone sets two right computations apart by over 1e-4."""
    name = "answerdotai/ModernBERT-base"
    x = ksl.data.Tokenizer.from_pretrained(name)(TEXTS, PAIRS)
    ours = BertPretrainer.from_pretrained(name).predict_on_batch(x)["mlm"]
    fused, plain = (
        run_peer(transformers.AutoModelForMaskedLM.from_pretrained(name, attn_implementation=kind), x).logits
        for kind in ("sdpa", "eager")
    )
    error, rounding = (np.abs(array(y) - array(fused))[x["padding_mask"]].max() for y in (ours, plain))
    print(f"{name}, published, mlm: {error:.1e}, against {rounding:.1e} within transformers")
    assert error < 3 * rounding < 0.05


def test_loading_bert_base_takes_little_more_memory_than_its_weights():
    report = run_python("-m", "benchmarks.loading").stdout
    print(report)
    assert float(re.search(r"([\d.]+) times", report)[1]) < 2.5


def test_the_span_model_fits_a_slice_of_xquad_across_windows(data_dir):
    articles = json.loads((data_dir / "xquad" / "xquad.en.json").read_text(encoding="utf-8"))["data"]
    examples = [
        (entry, a["paragraphs"][0]["context"])
        for a in articles[:16]
        for entry in a["paragraphs"][0]["qas"][:3]
    ]
    questions, passages = [entry["question"] for entry, _ in examples], [passage for _, passage in examples]
    truths = [entry["answers"][0] for entry, _ in examples]
    spans = [(truth["answer_start"], truth["answer_start"] + len(truth["text"])) for truth in truths]

    name = "google/bert_uncased_L-2_H-128_A-2"
    tokenizer = ksl.data.WordPieceTokenizer.from_pretrained(name)
    model = load_quietly(BertSpanExtractor, name, dropout=0)
    data = model.make_dataset(questions, passages, spans, tokenizer, max_length=96, batch_size=16, lengths=1)
    model.compile(ksl.optimizers.bert_optimizer(1e-3, total_steps=25 * len(data), bias_correction=True))
    model.fit(data, epochs=25, verbose=0)

    answers = model.answer(questions, passages, tokenizer, max_length=96)
    assert all(a.text and a.text == text[a.start : a.stop] for a, text in zip(answers, passages, strict=True))
    right = np.array(
        [(answer.start, answer.stop) == span for answer, span in zip(answers, spans, strict=True)]
    )
    lead_ins = tokenizer.tokenize(
        f"{q} {p[:stop]}" for q, p, (_, stop) in zip(questions, passages, spans, strict=True)
    )
    late = np.array([len(pieces) + 3 > 96 for pieces in lead_ins])
    print(f"{right.sum()} of {len(right)} exact; past the first window, {right[late].sum()} of {late.sum()}")
    assert late.sum() >= 5
    assert right.mean() >= 0.9
    assert right[late].mean() >= 0.9
