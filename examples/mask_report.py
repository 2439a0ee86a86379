"""What `pretrain_bert.py` prints: its progress, and how well the model fills masks in held-out text."""

import itertools

import keras
import numpy as np
import scipy.special

import keras_seqlab as ksl


class Progress(keras.callbacks.Callback):
    """One bar, with the time left, for all the epochs."""

    def __init__(self, batches: int) -> None:
        super().__init__()
        self._bar = keras.utils.Progbar(batches, interval=1, stateful_metrics=["loss"])

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        self._earlier = epoch * self.params["steps"]

    def on_train_batch_end(self, batch: int, logs: dict) -> None:
        self._bar.update(self._earlier + batch + 1, [("loss", float(logs["loss"]))])


def scores(
    model: ksl.models.BertPretrainer, held_out: ksl.data.PretrainingDataset, token_counts: np.ndarray
) -> dict[str, float]:
    """Only positions that show [MASK] count. At the other chosen ones, copying the input is often right."""
    answers, losses, guesses, pairs = [], [], [], []
    for x, y, weights in held_out:
        shown = np.take_along_axis(x["token_ids"], x["mask_positions"], axis=1)
        hidden = (weights["mlm"] > 0) & (shown == held_out.tokenizer.mask_token_id)
        logits = model.predict_on_batch(x)
        log_probabilities = scipy.special.log_softmax(logits["mlm"][hidden].astype("float32"), axis=-1)
        answers.extend(y["mlm"][hidden])
        losses.extend(-log_probabilities[np.arange(hidden.sum()), y["mlm"][hidden]])
        guesses.extend(log_probabilities.argmax(axis=-1))
        if "nsp" in y:
            pairs.extend((logits["nsp"].argmax(axis=-1) == y["nsp"])[weights["nsp"] > 0])
    frequencies = (token_counts + 1) / (token_counts + 1).sum()
    return {
        "positions": len(answers),
        "loss": np.mean(losses),
        "accuracy": np.equal(guesses, answers).mean(),
        "frequency_loss": -np.log(frequencies[answers]).mean(),
        "frequency_accuracy": np.equal(frequencies.argmax(), answers).mean(),
    } | ({"next_sentence": np.mean(pairs)} if pairs else {})


def print_scores(found: dict[str, float]) -> None:
    print(f"\nAt {found['positions']:,} masked positions in held-out text")
    print(
        f"  token frequencies  {found['frequency_loss']:.2f} nats   {found['frequency_accuracy']:.1%} right"
    )
    print(f"  the model          {found['loss']:.2f} nats   {found['accuracy']:.1%} right")
    if "next_sentence" in found:
        print(f"Next sentence: {found['next_sentence']:.1%} right, where chance is 50%")


def print_guesses(
    model: ksl.models.BertPretrainer, held_out: ksl.data.PretrainingDataset, count: int = 6
) -> None:
    """Hides a random word in the plainest sentences, which are chosen without looking at the answers."""
    tokenizer, rng = held_out.tokenizer, np.random.default_rng(0)
    passages = held_out.with_options(sequence_length=32, batch_size=1, next_sentence=False)
    candidates, last_token = [], "."
    for x, y, weights in itertools.islice(passages, 500):  # in the order of the text
        chosen = weights["mlm"] > 0
        x["token_ids"][0, x["mask_positions"][chosen]] = y["mlm"][chosen]  # the text as it was
        ids = x["token_ids"][x["padding_mask"]][1:-1]
        tokens = [tokenizer.id_to_token(token_id) for token_id in ids]
        is_sentence = last_token in ".:。" and tokens[-1] in ".。" and len(ids) > 6
        letters, last_token = np.mean([token.isalpha() for token in tokens]), tokens[-1]
        ends = [not token.startswith("##") for token in [*tokens[1:], ""]]
        if words := [at for at, token in enumerate(tokens) if token.isalpha() and ends[at]]:
            longer = [at for at in words if len(tokens[at]) > 3]
            candidates.append((is_sentence + letters, ids, rng.choice(longer or words)))

    print("\nIts guesses in held-out text")
    for _, ids, position in sorted(candidates, key=lambda candidate: -candidate[0])[:count]:
        answer, ids[position] = tokenizer.id_to_token(ids[position]), tokenizer.mask_token_id
        text = tokenizer.decode(ids)
        (guesses,) = model.fill_mask(text, tokenizer, top_k=3)
        print(f"  {text}\n    answer: {answer}   guesses:", ", ".join(guess.token for guess in guesses))
