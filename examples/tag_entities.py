"""Trains and scores an entity tagger: a CRF on top of a new bidirectional LSTM, or of a pretrained BERT.

python examples/tag_entities.py train.conll dev.conll test.conll
python examples/tag_entities.py train.conll dev.conll test.conll --bert sentence-transformers/all-MiniLM-L6-v2
python examples/tag_entities.py train.conll dev.conll test.conll --bert FacebookAI/roberta-base \\
    --learning-rate 5e-5 --batch-size 16 --no-crf --save tagger

A line holds a word first and its tag last, in BIO, BIOES, BMES or the like. A blank line ends a sentence.
"""

import argparse
from pathlib import Path

import keras
import numpy as np

import keras_seqlab as ksl

SPELLING = 12  # characters kept of each word, with a mark at either end
HEAD_RATE = 1e-3  # the peak learning rate of the randomly initialized layers on top of a BERT

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
for split in ("train", "dev", "test"):
    parser.add_argument(split, type=Path)
parser.add_argument("--bert", help="a checkpoint's folder, or its name on the Hugging Face Hub")
parser.add_argument("--epochs", type=int, help="3 with --bert, and 15 without")
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--learning-rate", type=float, help="the peak: 2e-4 with --bert, and 8e-3 without")
parser.add_argument("--no-crf", action="store_true", help="use a softmax for each word in place of the CRF")
parser.add_argument("--blstm", type=int, metavar="UNITS", help="with --bert, run a BLSTM over its words")
parser.add_argument(
    "--layer-decay", type=float, help="with --bert, such as 0.9: lower blocks learn more slowly"
)
parser.add_argument("--save", type=Path, help="with --bert, a folder for find_entities.py's --model")
parser.add_argument("--types", nargs="+", help="the entity types, if the training file lacks some")
parser.add_argument("--word-column", type=int, help="counted from 0")
parser.add_argument("--tag-column", type=int, default=-1, help="counted from 0, or from -1 at the end")
parser.add_argument("--encoding", default="utf-8", help="of the three files")
parser.add_argument("--output", type=Path, help="write the test file here, with the predicted BIO tags")
args = parser.parse_args()
if not args.bert and (args.blstm or args.layer_decay or args.save):
    parser.error("--blstm, --layer-decay and --save need --bert")
if args.save and args.save.is_file():
    parser.error(f"--save must be a folder, but {args.save} is a file")
keras.utils.set_random_seed(0)

# Data
reading = {"word_column": args.word_column, "tag_column": args.tag_column, "encoding": args.encoding}
train, dev, test = (ksl.data.read_conll(path, **reading) for path in (args.train, args.dev, args.test))
types = args.types or list(ksl.metrics.entity_scores(train.tags, train.tags).by_type)
for path, text in (args.train, train), (args.dev, dev), (args.test, test):
    if not set(ksl.metrics.entity_scores(text.tags, text.tags).by_type) <= set(types):
        known = [tag for tag in text.labels if all(kind in types for kind, *_ in ksl.metrics.entities([tag]))]
        ksl.data.read_conll(path, labels=known, **reading)  # names the line of the first unknown tag
tags = ["O", *(f"{role}-{kind}" for kind in types for role in "BI")]


def in_bio(sentence: list[str]) -> list[str]:
    """The same entities, each begun by a B tag, as the CRF's rules demand."""
    result = ["O"] * len(sentence)
    for kind, start, stop in ksl.metrics.entities(sentence):
        result[start:stop] = [f"B-{kind}"] + [f"I-{kind}"] * (stop - start - 1)
    return result


# Model
if args.bert:
    tokenizer = ksl.data.Tokenizer.from_pretrained(args.bert)
    blstm = ksl.layers.BRNN(ksl.layers.LSTM(args.blstm, return_sequences=True)) if args.blstm else None
    model = ksl.models.BertTagger.from_pretrained(
        args.bert, labels=tags, recurrent=blstm, crf=not args.no_crf
    )
    lengths = 20 if keras.backend.backend() == "torch" else 3  # the other backends compile each length
    train_data, dev_data = (
        model.make_dataset(
            text.words, map(in_bio, text.tags), tokenizer, batch_size=args.batch_size, lengths=lengths
        )
        for text in (train, dev)
    )
    epochs, rate = args.epochs or 3, args.learning_rate or 2e-4
    optimizer = ksl.optimizers.bert_optimizer(
        rate,
        total_steps=epochs * len(train_data),
        bias_correction=True,
        layer_decay=args.layer_decay or 1,
        head_rate_factor=max(HEAD_RATE / rate, 1),
    )
    model.compile(optimizer)
else:
    vocabulary = ksl.data.Vocabulary(train.words, lowercase=True)

    def hide_rare_words(x: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
        # Most names in new text are unknown words, so the model must learn to do without them.
        return x | {"words": vocabulary.hide_rare(x["words"], rng, strength=4)}

    train_data, dev_data, test_data = (
        ksl.data.BucketedDataset(
            {
                "words": vocabulary.encode_words(text.words),
                "characters": vocabulary.encode_characters(text.words, width=SPELLING),
            },
            map(in_bio, text.tags),
            labels=tags,
            batch_size=args.batch_size,
            lengths=2,
            augment=hide_rare_words,
        )
        for text in (train, dev, test)
    )
    inputs = {
        "words": keras.Input((None,), dtype="int32", name="words"),
        "characters": keras.Input((None, SPELLING), dtype="int32", name="characters"),
    }
    spelling = keras.layers.Embedding(vocabulary.num_characters, 24, "random_normal")(inputs["characters"])
    spelling = keras.ops.max(keras.layers.Conv2D(64, (1, 3))(spelling), axis=2)
    x = keras.layers.Embedding(vocabulary.num_words, 64)(inputs["words"])
    x = keras.layers.Dropout(0.4)(keras.layers.Concatenate()([x, spelling]))
    x = ksl.layers.BRNN(ksl.layers.PeepholeLSTM(64, return_sequences=True))(x, mask=inputs["words"] > 0)
    scores = keras.layers.Dense(len(tags))(keras.layers.Dropout(0.4)(x))
    epochs = args.epochs or 15
    rate = keras.optimizers.schedules.CosineDecay(args.learning_rate or 8e-3, epochs * len(train_data))
    crf = ksl.layers.CRF(len(tags), allowed_transitions=ksl.decoding.allowed_transitions(tags))
    model = keras.Model(inputs, scores if args.no_crf else crf(scores))
    loss = ksl.losses.TokenCrossentropy() if args.no_crf else ksl.losses.CRF()
    model.compile(keras.optimizers.Adam(rate, global_clipnorm=5), loss)

# Training
f1 = ksl.callbacks.LabellingMetrics(dev_data, [ksl.metrics.entity_f1])
keep_best = keras.callbacks.EarlyStopping("val_entity_f1", mode="max", patience=8, restore_best_weights=True)
model.fit(train_data, epochs=epochs, callbacks=[f1, keep_best], verbose=2)

# Results
if args.save:
    tokenizer.save_pretrained(args.save)
    bare = keras.models.clone_model(model)  # without the optimizer, whose state would triple the file
    bare.set_weights(model.get_weights())
    bare.save(args.save / "tagger.keras")
if args.bert:
    predictions = model.tag(test.words, tokenizer)
else:
    predictions = test_data.predict(
        model, decode=ksl.decoding.argmax if args.no_crf else ksl.decoding.viterbi
    )
print(ksl.metrics.entity_scores(test.tags, predictions))
if args.output:
    test.write(args.output, predictions)
