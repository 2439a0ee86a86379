"""Trains a GRU to forecast time series one step ahead, and compares it with two simple baselines.

python examples/forecast.py                                          # on a generated series
python examples/forecast.py sales.csv --column units --column price  # on columns of your CSV file

The model reads all the named columns and forecasts each of them. It trains on the first 70% of the time
steps, uses the next 15% for early stopping, and is scored on the rest. The baselines repeat the last value,
and the value one season earlier. A value is scored only if all three forecasts exist for it. The script then
streams the series, forecasts beyond its end, and writes a CSV file and a plot, which needs the extra `plots`.

The file: commas, semicolons, tabs or bars may separate the cells, and a title may precede the header. Blank
lines are skipped. A line of totals, or an ambiguous number such as 1.200, is reported as an error with its
line number. Use --decimal and --encoding if the file needs them.

Order: if a column holds dates such as 2024-03-15, 03/15/2024, 15.03.2024 or Mar 15, 2024, the lines are
sorted by date. Otherwise put the oldest line first. You get a warning if a column might hold dates but cannot
be read. If the order depends on whether the day or the month comes first, the script warns and assumes that
the file is sorted, or stops if that does not decide it. --date-format %d/%m/%Y resolves both cases. If dates
repeat or are unevenly spaced, it warns and takes each line as one time step.

Gaps: empty cells, marks such as NA, and dates missing from an evenly spaced series are gaps. Daily dates that
never fall on a weekend count as working days. A time step without any value is masked, and a flag tells the
model when only some columns have a gap.
"""

import argparse
import csv
from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np
from keras import ops
from series_csv import read_columns

import keras_seqlab as ksl

# Settings
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("file", nargs="?", type=Path, help="a CSV file with a header")
parser.add_argument(
    "--column", action="append", help="a column to forecast; may be repeated (default: value)"
)
parser.add_argument(
    "--season", type=int, help="time steps in a season (default: the lag that best fits the training part)"
)
parser.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, . or ,")
parser.add_argument("--date-format", help="for `strptime`, such as %%d/%%m/%%Y, where dates are ambiguous")
parser.add_argument("--encoding", default="utf-8")
parser.add_argument("--window", type=int, default=64, help="time steps in a training sequence")
parser.add_argument("--epochs", type=int, default=40)
parser.add_argument("--horizon", type=int, default=48, help="time steps to forecast beyond the end")
parser.add_argument("--output", type=Path, default=Path("output/forecast"), help="folder for plot and CSV")
args = parser.parse_args()
if min(args.window, args.epochs, args.horizon, 1 if args.season is None else args.season) < 1:
    parser.error("--window, --epochs, --horizon and --season must each be at least 1.")
keras.utils.set_random_seed(0)

# Data
names = list(dict.fromkeys(args.column or ["value"]))
if args.file:
    try:
        series = np.array(read_columns(args.file, names, args.decimal, args.encoding, args.date_format)).T
    except UnicodeError:
        parser.error(f"{args.file} is not {args.encoding} text. Name its encoding with --encoding.")
    except (OSError, LookupError, ValueError, csv.Error) as error:
        parser.error(f"{args.file}: {error}")
else:
    hours = np.arange(2000)[:, None]
    series = 50 + hours / 100 + 8 * np.sin(2 * np.pi * hours / 24) + 3 * np.sin(2 * np.pi * hours / 7)
    series = series + np.random.normal(0, 0.5, (len(hours), len(names)))
known = ~np.isnan(series)  # (steps, columns), like all that follows
if (count := known.sum(axis=0).min()) < 30:
    parser.error(f"A series has {count} values. Training and testing need at least 30.")
end = np.flatnonzero(known.any(axis=1))[-1] + 1
series, known, steps = series[:end], known[:end], np.arange(end)
latest = np.take_along_axis(series, np.maximum.accumulate(known * steps[:, None]), axis=0)


def before(values: np.ndarray, lag: int) -> np.ndarray:
    return np.pad(values, ((lag, 0), (0, 0)), constant_values=np.nan)[:end]


# The model reads and predicts changes, because those stay in range when a series drifts. A change across a
# gap is never a target.
dev_start, test_start = int(0.7 * end), int(0.85 * end)
changes = series - before(series, 1)
if any(np.isnan(part).all(axis=0).any() for part in np.split(changes, [dev_start, test_start])):
    parser.error("Each series needs neighbouring values in its first 70%, the next 15% and the last 15%.")
mean, deviation = np.nanmean(changes[:dev_start], axis=0), np.nanstd(changes[:dev_start], axis=0)
deviation[deviation == 0] = 1
targets = (np.roll(changes, -1, axis=0) - mean) / deviation
# A flag says whether each column has a value. A step without any is all zeros, and so is masked.
seen = (series - before(latest, 1) - mean) / deviation
inputs = np.hstack([np.nan_to_num(seen), ~np.isnan(seen)]).astype("float32")


def squared_error(y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return ops.mean(ops.where(ops.isnan(y), 0, ops.square(predicted - ops.nan_to_num(y))), axis=-1)


# Model
gru = ksl.layers.GRU(32, return_sequences=True)
model = keras.Sequential([keras.Input((None, 2 * len(names))), keras.layers.Masking(), gru])
model.add(keras.layers.Dense(len(names)))
model.compile(keras.optimizers.Adam(5e-3, global_clipnorm=1.0), squared_error)

# Training, on random windows of the first 70%
window = min(args.window, dev_start // 2)
starts = np.random.randint(dev_start - window, size=512)[:, None] + np.arange(window)
# Validation reads the series from their start, and scores the steps after the training part alone.
dev_targets = np.where(steps[:, None] + 1 < dev_start, np.nan, targets)
dev = inputs[None, : test_start - 1], dev_targets[None, : test_start - 1]
stop = keras.callbacks.EarlyStopping(patience=8, restore_best_weights=True)
model.fit(
    inputs[starts], targets[starts], validation_data=dev, epochs=args.epochs, callbacks=[stop], verbose=0
)

# The test errors, beside those of the baselines
predicted = model.predict_on_batch(inputs[None])[0]
forecast = before(series + predicted * deviation + mean, 1)
lags = np.arange(2, min(dev_start // 3, 1000))
misfits = [np.ma.masked_invalid(changes - before(changes, lag))[:dev_start].std(axis=0) for lag in lags]
seasons = [args.season] * len(names) if args.season else lags[np.ma.array(misfits).argmin(axis=0)]
for column, (name, season) in enumerate(zip(names, seasons, strict=True)):
    rivals = {
        "repeat last value": before(series, 1),
        f"repeat last season of {season}": before(series, season),
    }
    errors = np.array([abs(each - series)[test_start:, column] for each in (forecast, *rivals.values())])
    errors = errors[:, ~np.isnan(errors).any(axis=0)]
    if not errors.size:
        parser.error(f"No value of {name} in the test part has one {season} steps before. Change --season.")
    print(f"Mean absolute error of {name}, one step ahead, on {errors.shape[1]} values of the last 15%")
    for method, missed in zip(("GRU", *rivals), errors, strict=True):
        print(f"  {method + ':':<27} {missed.mean():.4g}")

# A stream remembers the past, and so needs only each new step.
stream = ksl.models.Stream(model)
streamed = np.hstack([stream(chunk) for chunk in np.split(inputs[None], steps[test_start:], axis=1)])[0]
print(f"Streamed step by step, the forecasts differ by at most {abs(streamed - predicted).max():.1e}")

# Beyond the end of the data, the model reads its own forecasts.
ahead = [np.asarray(streamed[-1])]
while len(ahead) < args.horizon:
    ahead.append(stream(np.hstack([ahead[-1], np.ones(len(names))])[None, None])[0, 0])
future = latest[-1] + np.cumsum(np.array(ahead) * deviation + mean, axis=0)

# Write the forecasts and the plot
args.output.mkdir(parents=True, exist_ok=True)
coming, recent = end + 1 + np.arange(args.horizon), steps[max(test_start, end - 120) :]
with (args.output / "forecast.csv").open("w", encoding="utf-8", newline="") as file:
    csv.writer(file, lineterminator="\n").writerow(["step", *(names if names[1:] else ["forecast"])])
    np.savetxt(file, np.column_stack([coming, future]), "%.10g", ",")
figure, plots = plt.subplots(
    len(names), squeeze=False, figsize=(10, 1 + 3 * len(names)), layout="constrained"
)
for column, axes in enumerate(plots[:, 0]):
    axes.plot(recent + 1, series[recent, column], color="black", label="actual")
    axes.plot(recent + 1, series[recent - 1, column], color="silver", zorder=1, label="repeat last value")
    axes.plot(recent + 1, forecast[recent, column], label="GRU, one step ahead")
    axes.plot(
        [end, *coming], [latest[-1, column], *future[:, column]], "--", label="GRU, on its own forecasts"
    )
    axes.set_ylabel(names[column], parse_math=False)
axes.set_xlabel("step")
figure.legend(handles=axes.lines, loc="outside upper center", ncols=4, frameon=False)
figure.savefig(args.output / "forecast.png", dpi=120)
print(f"The plot and the next {args.horizon} values are in {args.output}")
