"""Trains a model to read images of printed or handwritten lines, and prints its character error rate.

python examples/read_lines.py lines --read new_line.png

The folder holds an image of each line, such as `a1.png`, and its text in `a1.gt.txt` or `a1.txt`. If it has
no text files at all, as is usual for captchas, each image's name is its text. A tenth of the lines is held
out for validation, and another tenth for testing.

The model has masked convolutions, a bidirectional LSTM and the CTC loss. The script needs the extra `images`.
"""

import argparse
import re
import unicodedata
from pathlib import Path

import keras
import numpy as np
from keras import layers
from PIL import Image, ImageOps

import keras_seqlab as ksl

HEIGHT = 32
MAX_WIDTH = 100_000  # the limit on an image's width at that height, and on the bytes of its text
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("lines", type=Path, help="a folder of line images with their texts")
parser.add_argument("--epochs", type=int, default=20, help="passes over the training lines (default: 20)")
parser.add_argument("--read", type=Path, nargs="+", default=[], help="images to read after training")
args = parser.parse_args()
keras.utils.set_random_seed(0)


def columns(path: Path) -> np.ndarray:
    """The image as (width, HEIGHT, 1), with time first. No pixel is 0, which `Masking` takes for padding."""
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
    except OSError as error:
        parser.error(f"'{path}' is not a readable image: {error}")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    size = (max(round(image.width * HEIGHT / image.height), 4), HEIGHT)
    if size[0] > MAX_WIDTH:
        parser.error(f"'{path}' would be over {MAX_WIDTH:,} pixels wide, the limit. Cut it into parts.")
    grey = np.asarray(image.convert("F").resize(size)).T[..., None]
    return 0.01 + (grey.max() - grey) / max(np.ptp(grey), 1e-6)


def transcript(image: Path) -> str:
    path = next(filter(Path.exists, map(image.with_suffix, (".gt.txt", ".txt"))), None)
    if path is None:
        parser.error(f"'{image}' has no text. Write it into '{image.with_suffix('.gt.txt')}'.")
    if path.stat().st_size > MAX_WIDTH:
        parser.error(f"'{path}' has over {MAX_WIDTH:,} bytes, the limit. Keep only the text of its image.")
    try:
        lines = path.read_text("utf-8-sig").strip().splitlines()
    except UnicodeDecodeError:
        parser.error(f"'{path}' is not UTF-8. Save it again in that encoding.")
    if len(lines) > 1:
        parser.error(f"'{path}' holds {len(lines)} lines. Cut the image into one for each.")
    text = re.sub(r"\s", " ", "".join(lines))  # an image does not show which kind of space it has
    if not text or any(unicodedata.category(character) == "Cc" for character in text):
        parser.error(f"'{path}' holds {text!r}. Write just the characters that its image shows.")
    return text


# Data
files = sorted(path for path in args.lines.glob("*") if not path.name.startswith("."))
images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
if len(images) < 3:
    parser.error(f"'{args.lines}' holds {len(images)} images, too few to train, validate and test on.")
has_texts = any(path.suffix.lower() == ".txt" for path in files)
texts = [unicodedata.normalize("NFC", transcript(path) if has_texts else path.stem) for path in images]
x, new = list(map(columns, images)), list(map(columns, args.read))

labels = ["<blank>", *sorted(set("".join(texts)))]
held_out = len(images) // 10 + 1
test, dev, train = np.split(np.random.default_rng(0).permutation(len(images)), [held_out, 2 * held_out])
train_data, dev_data = (
    ksl.data.BucketedDataset(
        [x[i] for i in part], [list(texts[i]) for i in part], labels=labels, batch_size=16
    )
    for part in (train, dev)
)

# Model
model = keras.Sequential([keras.Input((None, HEIGHT, 1)), layers.Masking()])
for filters, pool in (16, (2, 2)), (32, (1, 2)):  # one time step for every two columns
    model.add(ksl.layers.Masked(layers.Conv2D(filters, 3, padding="same", activation="relu")))
    model.add(ksl.layers.Masked(layers.MaxPooling2D(pool)))
model.add(ksl.layers.Masked(layers.Reshape((-1, HEIGHT // 4 * 32))))
model.add(layers.Dense(64))
model.add(layers.LayerNormalization())
model.add(ksl.layers.BRNN(ksl.layers.PeepholeLSTM(64, return_sequences=True, dropout=0.1)))
model.add(layers.Dense(len(labels)))

# Training
learning_rate = keras.optimizers.schedules.CosineDecay(5e-3, args.epochs * len(train_data))
model.compile(keras.optimizers.Adam(learning_rate, global_clipnorm=5), ksl.losses.CTC())
scores = ksl.callbacks.LabellingMetrics(dev_data, [ksl.metrics.label_error_rate])
model.fit(train_data, epochs=args.epochs, callbacks=[scores], verbose=2)

# Result
data = ksl.data.BucketedDataset([x[i] for i in test] + new, labels=labels)
read = ["".join(line) for line in data.predict(model, decode=ksl.decoding.ctc_beam_search)]
error_rate = ksl.metrics.label_error_rate([texts[i] for i in test], read[: len(test)])
print(f"Test character error rate: {error_rate:.2%} on {len(test)} lines")
for path, text in zip(args.read, read[len(test) :], strict=True):
    print(f"{path}: {text}")
