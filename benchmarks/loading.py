"""What loading a published BERT adds to a process's peak memory, on the backend in KERAS_BACKEND. Linux only.

python -m benchmarks.loading
"""

import argparse
import time
from pathlib import Path

import keras

import keras_seqlab as ksl


def resident_bytes(field: str) -> int:
    """`VmRSS` is the memory in use and `VmHWM` its peak. Both count the pages of mapped files."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status[field].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="google-bert/bert-base-uncased", help="a Hub name or a folder")
    args = parser.parse_args()

    keras.ops.convert_to_numpy(keras.ops.zeros(1))  # the framework's own start is no part of loading
    before, started = resident_bytes("VmRSS"), time.process_time()
    model = ksl.models.BertPretrainer.from_pretrained(args.model)
    for weight in model.weights:
        keras.ops.convert_to_numpy(weight[:1])  # JAX may still be copying
    added, seconds = resident_bytes("VmHWM") - before, time.process_time() - started
    size = 4 * model.count_params()
    print(
        f"{keras.backend.backend()}: weights {size / 1e6:.0f} MB, peak memory +{added / 1e6:.0f} MB "
        f"({added / size:.2f} times), {seconds:.1f} CPU seconds"
    )


if __name__ == "__main__":
    main()
