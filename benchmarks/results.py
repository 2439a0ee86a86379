"""The raw measurements of a run, kept as JSON lines: first the settings, then each result as it arrives."""

import contextlib
import dataclasses
import datetime
import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from benchmarks.timing import Timing

ROOT = Path(__file__).parents[1]
PACKAGES = (
    "keras",
    "jax",
    "tensorflow",
    "torch",
    "numba",
    "keras-hub",
    "transformers",
    "sentence-transformers",
)
SWITCHES = ("BENCH_TORCH_COMPILE", "SEQLAB_KERNELS")  # environment variables that change what is timed
POLICY, ROUNDS = "float32", 7


@dataclasses.dataclass
class Settings:
    date: str = dataclasses.field(compare=False)
    processor: str
    cores: int
    gpu: str
    versions: dict[str, str]
    policy: str
    rounds: int
    switches: dict[str, str]


@dataclasses.dataclass
class Result:
    """One implementation on one shape. A baseline has a result for each backend that it is compared with."""

    benchmark: str
    backend: str
    shape: tuple[int, ...]
    name: str
    is_baseline: bool
    timing: Timing
    work: float = 1  # what a step gets done, where the implementations differ in that
    jit: bool | None = None
    megabytes: float | None = None
    utilization: float | None = None


def current_settings(policy: str, rounds: int) -> Settings:
    # The package's own version is read from its source, because importing it would load a backend.
    source = (ROOT / "keras_seqlab" / "__init__.py").read_text(encoding="utf-8")
    versions = {"Python": platform.python_version()}
    versions["keras_seqlab"] = re.findall(r'__version__ = "(.+)"', source)[0]
    for name in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)

    processor, cores, gpu = platform.processor(), os.cpu_count(), ""
    if platform.system() == "Linux":
        names = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        processor, cores = names[0] if names else platform.machine(), len(os.sched_getaffinity(0))
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
        answer = subprocess.run(query, capture_output=True, text=True, check=False)
        gpu = "" if answer.returncode else answer.stdout.strip()

    switches = {name: os.environ[name] for name in SWITCHES if os.environ.get(name)}
    return Settings(str(datetime.date.today()), processor, cores, gpu, versions, policy, rounds, switches)


def start(settings: Settings, folder: Path = ROOT / "output" / "benchmarks") -> Path:
    """Makes the file of a new run."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{datetime.datetime.now():%Y-%m-%d-%H%M%S}-{os.getpid()}.jsonl"
    append(path, [settings])
    return path


def append(path: Path, records: Iterable[Settings | Result]) -> None:
    lines = [json.dumps(dataclasses.asdict(record)) + "\n" for record in records]
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(lines))


def read(*paths: Path) -> tuple[Settings, list[Result]]:
    """Joins runs that have the same settings. Where two measured the same thing, the later file counts."""
    settings, results = [], {}
    for path in paths:
        first, *records = map(json.loads, path.read_text(encoding="utf-8").splitlines())
        settings.append(Settings(**first))
        if settings[-1] != settings[0]:
            raise ValueError(f"{path} has another machine or other settings than {paths[0]}. Pass it alone.")
        for record in records:
            result = Result(
                **record | {"shape": tuple(record["shape"]), "timing": Timing(**record["timing"])}
            )
            results[result.benchmark, result.backend, result.shape, result.name] = result
    return settings[-1], list(results.values())
