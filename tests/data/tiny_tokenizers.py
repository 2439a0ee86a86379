"""Folders with a tiny tokenizer of each kind, trained and saved by `tokenizers` and `transformers`."""

import json

import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

SENTENCES = [
    "The cats sat on the mat (in Paris).",
    "Who saw Anna's dog? O'Brien, of New York, saw it.",
    "Dogs don't purr; cats do: so-so.",
    "Café <b> [x] / @anna #cats 12,5",
    "图书馆开门。ภาษาไทย",
]
ANGLED = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
SQUARE = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ENCODERS = ["roberta", "modernbert", "xlm-roberta", "mpnet", "distilbert"]


def byte_level(special):
    pipeline = tokenizers.Tokenizer(models.BPE())
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    pipeline.train_from_iterator(SENTENCES[:4], trainer)  # so Chinese and Thai take a piece a byte
    return pipeline


def merges_of(pipeline):
    return [tuple(pair) for pair in json.loads(pipeline.to_str())["model"]["merges"]]


def unigram_pieces():
    letters = sorted(set("".join(SENTENCES).replace(" ", "▁") + "mask"))
    longer = ["▁The", "▁the", "▁cat", "▁dog", "▁sat", "▁Par", "is", "▁New", "▁York", ").", "图书馆", "ภาษา"]
    return [*((t, 0.0) for t in ANGLED), *((t, -3.0) for t in longer), *((t, -5.0) for t in letters)]


def wordpieces(special):
    letters = sorted(set("".join(SENTENCES).lower()) - {" "})
    tokens = [*special, "the", "cat", "dog", "sat", "par", "##is", *letters, *(f"##{c}" for c in letters)]
    return {token: index for index, token in enumerate(tokens)}


def make(kind):
    if kind == "roberta":
        pipeline = byte_level(ANGLED)
        mask = tokenizers.AddedToken("<mask>", lstrip=True, special=True)
        return transformers.RobertaTokenizer(pipeline.get_vocab(), merges_of(pipeline), mask_token=mask)
    if kind == "gpt2":
        pipeline = byte_level(["<|endoftext|>"])
        return transformers.GPT2Tokenizer(pipeline.get_vocab(), merges_of(pipeline))
    if kind == "modernbert":
        pipeline = byte_level(SQUARE)
        pipeline.normalizer = normalizers.NFC()
        pipeline.add_tokens(["   ", "  "])
        pipeline.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        roles = {f"{token[1:-1].lower()}_token": token for token in SQUARE}
        return transformers.PreTrainedTokenizerFast(tokenizer_object=pipeline, **roles)
    if kind == "xlm-roberta":
        return transformers.XLMRobertaTokenizer(unigram_pieces())
    if kind == "mpnet":
        return transformers.MPNetTokenizer(wordpieces([*ANGLED, "[UNK]"]))
    return {"distilbert": transformers.DistilBertTokenizer, "bert": transformers.BertTokenizer}[kind](
        wordpieces(SQUARE)
    )


def save(kind, folder):
    make(kind).save_pretrained(folder)
    return folder
