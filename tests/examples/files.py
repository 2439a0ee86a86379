"""Small files of the kinds that users bring to the examples."""

import itertools
import json

import numpy as np
from PIL import Image, ImageDraw
from scipy.io import wavfile

from keras_seqlab.data import WordPieceTokenizer
from keras_seqlab.models import BertEncoder, BertTagger

# In IOB1, which the CRF's rules forbid until the example has converted it.
TAGGED = "Ada I-person\nLovelace I-person\nleft O\n\nVisit O\nLondon I-place\ntoday O\n\n"
CHAINS = "<>\nA h\nA h\nG _\nV e\nend\n<>\nV e\nG _\nG _\nA h\n<end>\n"
SOUNDS = {"a": "AE", "é": "EY", "k": "K", "s": "S", "t": "T"}
WORDS = ["".join(word) for length in (2, 3, 4) for word in itertools.product(SOUNDS, repeat=length)]
PAIRS = "".join(f"{word}\t{' '.join(map(SOUNDS.get, word))}\n" for word in WORDS)
TUNE = [[60, 64], [], [62], [67]] * 2
PETS = '\ufeffPets\r\n\r\nCategory;Text\r\ncat;"the\ncats"\r\n;\r\ndog;the dogs\r\n'
PASSAGE = "The cats sat. New York."
QUESTION = {"question": "Who?", "answers": [{"answer_start": 14, "text": "New York"}]}
SQUAD = json.dumps({"data": [{"paragraphs": [{"context": PASSAGE, "qas": [QUESTION]}]}]})
CORPUS = "The cat sat down. Then it slept.\n\nRain fell. It was cold.\n\n"
PIECES = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat dog sat who ##s new york . ?"


def record(path, pitch, rate=8000, channels=1):
    tone = 9000 * np.sin(2 * np.pi * pitch * np.arange(rate // 6) / rate)
    wavfile.write(path, rate, np.tile(tone[:, None], channels).astype("int16"))


def draw(path, text):
    image = Image.new("L", (7 * len(text) + 4, 14), "white")
    ImageDraw.Draw(image).text((2, 1), text, "black")
    path.parent.mkdir(exist_ok=True)
    image.save(path)


def write_checkpoint(folder, labels=None, positions=16, head=BertTagger):
    """A tiny random BERT: an encoder, or one under `head` if it has `labels`."""
    tokenizer = WordPieceTokenizer(PIECES.split())
    model = BertEncoder(tokenizer.vocabulary_size, 1, 2, 16, 16, max_sequence_length=positions, dropout=0)
    (head(model, labels=labels) if labels else model).save_pretrained(folder, tokenizer=tokenizer)
