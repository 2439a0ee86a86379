"""A byte-level BPE pipeline in the `tokenizers` library: building it, and learning its merges."""

import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from keras_seqlab._files import PathLike
from keras_seqlab.data.text._cache import ArrayWriter
from keras_seqlab.data.text.corpus import Corpus
from keras_seqlab.data.tokenizers import _template

# In order of id, so that padding, start and end are the 0, 1 and 2 of the sequence-to-sequence models.
SPECIAL_TOKENS = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
SMALLEST = len(SPECIAL_TOKENS) + 256

# No token crosses these runs: letters, digits or signs, each with the space before it, and white space.
# GPT-2's pattern would break a Hindi or Thai word at every vowel sign. The bound keeps training fast on text
# without spaces. Since brackets and letters part, no merge can spell a special token.
_RUN = r" ?[\p{L}\p{M}\x{200c}\x{200d}]{1,64}| ?\p{N}{1,64}| ?[^\s\p{L}\p{N}]{1,64}|\s{1,64}(?!\S)|\s"


def train(
    corpus: Corpus, size: int, lowercase: bool, cache: PathLike | None, verbose: bool
) -> tokenizers.Tokenizer:
    """A pipeline from the cache, or else from the corpus."""
    entry = corpus._entry(cache, "merges", verbose=verbose, size=size, lowercase=lowercase)

    def write(model: ArrayWriter) -> None:
        if verbose:
            print("Learning tokens")
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=list(SPECIAL_TOKENS.values()),
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        learner = _pipeline(models.BPE(), lowercase)
        learner.train_from_iterator((sentence for _, sentence in corpus.sentences(verbose=verbose)), trainer)
        corpus._check_unchanged(entry)
        learned = json.loads(learner.to_str())["model"]
        model.extend(list(json.dumps([learned["vocab"], learned["merges"]]).encode()))

    ids, merges = json.loads(entry.arrays(write, model="u1")["model"].tobytes())
    pipeline = _pipeline(models.BPE(ids, [tuple(pair) for pair in merges]), lowercase)
    # A typed mask stands for a token, and a word's first token holds the space before it.
    pipeline.add_special_tokens([tokenizers.AddedToken(SPECIAL_TOKENS["mask_token"], lstrip=True)])
    ends = (ids[SPECIAL_TOKENS[role]] for role in ("cls_token", "sep_token"))
    _template.write(_template.of_bert(*ends), pipeline)
    return pipeline


def _pipeline(model: models.BPE, lowercase: bool) -> tokenizers.Tokenizer:
    pipeline = tokenizers.Tokenizer(model)
    if lowercase:
        pipeline.normalizer = normalizers.Lowercase()
    runs = pre_tokenizers.Split(tokenizers.Regex(_RUN), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.Sequence([runs, as_bytes]), decoders.ByteLevel()
    return pipeline
