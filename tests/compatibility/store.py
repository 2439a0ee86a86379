"""Writes each kind of file that no version has stored into `stored/<version>/`, with its results.

It never replaces one. Run it on the oldest Keras that is supported, so that the tests open the files across
an upgrade.
"""

import json
from pathlib import Path

import keras
import numpy as np

import keras_seqlab as ksl
from tests.compatibility import objects
from tests.helpers import normal, randomize

STORED = Path(__file__).with_name("stored")
SENTENCES = ["The cat sat, unbelievably.", "Café [MASK] 图书"]


def store_model(path):
    model, x = objects.MODELS[path.name]()
    randomize(model)
    # An update from made-up gradients fills the optimizer's variables.
    model.optimizer.apply(
        [keras.ops.array(normal(*w.shape)) for w in model.trainable_weights], model.trainable_weights
    )
    model.save(path.with_suffix(".keras"))
    model.save_weights(path.with_suffix(".weights.h5"))
    return objects.results(model, x)


def store_checkpoint(path):
    model, x = objects.MODELS[path.name.removeprefix("checkpoint_")]()
    randomize(model)
    model.save_pretrained(path, tokenizer=ksl.data.WordPieceTokenizer(objects.PIECES.split()))
    return keras.tree.flatten(model.predict_on_batch(x))


def store_tokenizer(path):
    corpus = ksl.data.Corpus.from_texts([objects.TEXT])
    tokenizer = ksl.data.WordPieceTokenizer.train(corpus, vocabulary_size=60, lowercase=False, verbose=False)
    tokenizer.save_pretrained(path)
    return keras.tree.flatten(tokenizer(SENTENCES, SENTENCES[::-1]))


def store_translator(path):
    corpus = ksl.data.Corpus.from_texts([objects.TEXT])
    tokenizer = ksl.data.Tokenizer.train(corpus, vocabulary_size=280, verbose=False)
    sizes = {"num_layers": 1, "num_heads": 2, "hidden_dim": 4, "intermediate_dim": 3}
    model = ksl.models.Transformer.from_tokenizer(tokenizer, **sizes)
    randomize(model)
    tokenizer.save_pretrained(path)
    model.save(path / "model.keras")
    return objects.translations(model, tokenizer)


def store_byte_level_tokenizer(path):
    corpus = ksl.data.Corpus.from_texts([objects.TEXT])
    tokenizer = ksl.data.Tokenizer.train(corpus, vocabulary_size=280, lowercase=True, verbose=False)
    tokenizer.save_pretrained(path)
    return keras.tree.flatten(tokenizer(SENTENCES, SENTENCES[::-1]))


def store_table_cache(path):
    path.mkdir()
    table = 'id,text\n1,"Am 3. Mai regnete es. Die Katze schlief, lange."\n2,Es war kalt. Das Café schloss.\n'
    (path / "texts.csv").write_bytes(table.encode())
    batches = objects.table_batches(path)
    remove_locks(path / "cache")
    return batches


def store_any_script_tokenizer(path):
    tokenizer = objects.any_script_tokenizer(path / "cache")
    tokenizer.save_pretrained(path)
    remove_locks(path / "cache")
    return keras.tree.flatten(tokenizer([objects.MARKED_TEXT]))


def remove_locks(cache):
    """They belong to this machine."""
    for entry in cache.iterdir():
        if entry.is_file():
            entry.unlink()


def store_quantized(path):
    model, x = objects.quantized_classifier()
    path.mkdir()
    model.save(path / "model.keras")
    return [model.predict_on_batch(x)]


def store_vocabulary(path):
    vocabulary = ksl.data.Vocabulary([objects.TEXT.split()], lowercase=True)
    vocabulary.save(path / "words.json")
    return objects.vocabulary_ids(vocabulary)


class StopInMidEpoch(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = batch == 1


def store_run(path):
    run = objects.RUNS[path.name]
    run(folder=path, callbacks=[StopInMidEpoch()])
    return run()


def store_bert_run(path):
    run = objects.RUNS[path.name]
    run(folder=path, callbacks=[StopInMidEpoch()], weights=randomize)
    return run(weights=randomize)


WRITERS = {
    **dict.fromkeys(objects.MODELS, store_model),
    **{f"checkpoint_{name}": store_checkpoint for name in objects.MODELS if name.startswith("bert_")},
    "tokenizer": store_tokenizer,
    "byte_level_tokenizer": store_byte_level_tokenizer,
    "translator": store_translator,
    "table_cache": store_table_cache,
    "vocabulary": store_vocabulary,
    "any_script_tokenizer": store_any_script_tokenizer,
    "quantized": store_quantized,
    "run": store_run,
    "ordered_run": store_run,
    "bert_run": store_bert_run,
    "muon_run": store_bert_run,
}

if __name__ == "__main__":
    folder = STORED / ksl.__version__
    folder.mkdir(parents=True, exist_ok=True)
    for name, write in WRITERS.items():
        if not any(STORED.glob(f"*/{name}.json")):
            (folder / f"{name}.json").write_text(
                json.dumps([np.asarray(part).tolist() for part in write(folder / name)]) + "\n"
            )
