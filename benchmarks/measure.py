"""Runs benchmarks on the backend in KERAS_BACKEND. run.py starts it as a process for each backend."""

import importlib
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import results
from benchmarks.catalog import BENCHMARKS
from benchmarks.timing import interleave, peak_megabytes

# Keras is imported inside the functions, because the process of `torch.nn.LSTM` imports this file too.


def measure(name: str, shape: tuple[int, ...], rounds: int, peak_rate: float) -> Iterator[results.Result]:
    """Each implementation's result on its better `jit_compile` setting."""
    import keras

    from keras_seqlab._backend._buffers import spare_memory

    module, function = BENCHMARKS[name].function.split(".")
    race = getattr(importlib.import_module(f"benchmarks.{module}"), function)(*shape)
    contenders = race.ours | race.peers
    steps = {(label, jit): step for label, side in contenders.items() for jit, step in side.steps.items()}
    timings = interleave(steps, rounds)
    for index, (label, side) in enumerate(contenders.items()):
        _, jit = min((timings[label, jit].median, jit) for jit in side.steps)
        timing = timings[label, jit]
        spare_memory().clear()  # or the recurrent kernels' saved gates would not count
        yield results.Result(
            benchmark=name,
            backend=keras.backend.backend(),
            shape=shape,
            name=label,
            is_baseline=label in race.peers,
            timing=timing,
            work=float(side.work),
            jit=jit,
            megabytes=peak_megabytes(side.steps[jit]),
            utilization=float(race.flops / timing.median / peak_rate) if race.flops and not index else None,
        )


def main(path: Path, names: Sequence[str]) -> None:
    import keras

    from benchmarks.race import matrix_multiply_rate

    settings, _ = results.read(path)
    keras.config.set_dtype_policy(settings.policy)
    peak_rate, failures = matrix_multiply_rate(), []
    for name in names:
        print(f"Measuring {name} on {keras.backend.backend()}", flush=True)
        try:
            for shape in BENCHMARKS[name].shapes:
                results.append(path, measure(name, shape, settings.rounds, peak_rate))
        except Exception:  # the others still run, and the failure is reported at the end
            failures.append(f"The benchmark {name} failed.\n{traceback.format_exc()}")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
