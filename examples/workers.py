"""Sets up data-parallel training on several devices, on any backend. `pretrain_bert.py --workers` uses it.

This is a module to import, and not a script. To use it in a script of your own:

    rank, leave = workers.join(8)       # before the first tensor is created
    ...                                 # create the dataset and the model, and compile
    workers.vary_dropout(model, rank)
    model.fit(data)
    leave()

On TensorFlow, a worker is a device of this machine. On JAX and PyTorch it is a process, which reads the
environment variables that `torchrun` sets: RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT. If they
are not set, `join` starts the processes on this machine.
"""

import contextlib
import os
import random
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import keras

BACKEND = keras.backend.backend()
LOOPBACK = "127.0.0.1"


def refusal(count: int, precision: str, accumulate: int) -> str | None:
    """Returns the reason why Keras cannot train with these settings, or None if it can."""
    if count == 1 or BACKEND != "tensorflow":
        return None
    # Keras looks for overflow on the first device only, so an overflow on another would reach the weights.
    if precision == "mixed_float16":
        return "on TensorFlow, Keras cannot scale the loss on several workers; use mixed_bfloat16"
    if accumulate > 1:
        return "on TensorFlow, Keras cannot accumulate gradients on several workers; use JAX or PyTorch"
    return None


def join(count: int) -> tuple[int, Callable[[], None]]:
    """Sets up `count` workers. Returns this worker's rank, and a function to call after training."""
    if "RANK" in os.environ and count != (started := int(os.environ["WORLD_SIZE"])):
        sys.exit(f"{count} workers were asked for, but WORLD_SIZE says that {started} were started.")
    if count == 1:
        return 0, lambda: None
    if BACKEND == "tensorflow":
        return 0, mirror(count)
    if "RANK" not in os.environ:
        sys.exit(launch(count))
    if "LAUNCHER_HOLDS_STDIN" in os.environ:
        threading.Thread(target=end_with_the_launcher, daemon=True).start()
    rank = int(os.environ["RANK"])
    disconnect = connect_jax(rank, count) if BACKEND == "jax" else connect_torch(rank, count)
    # The library's datasets divide each batch among the workers themselves.
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))

    def leave() -> None:
        keras.distribution.set_distribution(None)
        disconnect()

    return rank, leave


def vary_dropout(model: keras.Model, rank: int) -> None:
    """Gives each PyTorch worker its own dropout seeds. Every worker must call this, after `compile`."""
    if BACKEND != "torch":
        return
    model.make_train_function()  # which copies the first worker's variables to the others, seeds included
    if rank:
        keras.utils.set_random_seed(rank)
        for variable in model.variables:
            if variable.name == "seed_generator_state":
                variable.assign([random.randrange(2**30), 0])


def mirror(count: int) -> Callable[[], None]:
    import tensorflow as tf

    if "RANK" in os.environ:
        sys.exit("Keras cannot train on several TensorFlow processes. Use one machine, or JAX or PyTorch.")
    kind = "GPU" if tf.config.list_physical_devices("GPU") else "CPU"
    if kind == "CPU":
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
    devices = tf.config.list_logical_devices(kind)
    if len(devices) < count:
        sys.exit(f"{count} workers need as many GPUs, and this machine has {len(devices)}.")
    tf.distribute.experimental_set_strategy(tf.distribute.MirroredStrategy(devices[:count]))
    return lambda: tf.distribute.experimental_set_strategy(None)


def connect_jax(rank: int, count: int) -> Callable[[], None]:
    import jax

    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(
        address,
        count,
        rank,
        local_device_ids=int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    return jax.distributed.shutdown


def connect_torch(rank: int, count: int) -> Callable[[], None]:
    import torch

    if keras.version().startswith("3.15."):
        sys.exit(f"Several workers on PyTorch need Keras 3.16. This is {keras.version()}.")
    keras.distribution.initialize(num_processes=count, process_id=rank)
    return torch.distributed.destroy_process_group


def end_with_the_launcher() -> None:
    """A killed launcher cannot stop its workers, which would then write beside those of the next run."""
    os.read(sys.stdin.fileno(), 1)  # it returns when the pipe closes
    os._exit(1)


def launch(count: int) -> int:
    """Runs this script `count` times, and stops all as soon as one fails. Returns the exit status."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    shared = os.environ | {"WORLD_SIZE": str(count), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}
    if BACKEND == "torch":
        import torch

        # As `torchrun` does. Left to the first worker, the meeting point would listen on every interface.
        _store = torch.distributed.TCPStore(
            LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        loopback = socket.if_indextoname(1)
        shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": loopback}
    listener.close()

    command = [sys.executable, *sys.orig_argv[1:]]
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in map(str, range(count)):
            place = {"RANK": rank, "LOCAL_RANK": rank, "LAUNCHER_HOLDS_STDIN": "1"}
            output = None if rank == "0" else subprocess.DEVNULL
            process = subprocess.Popen(command, env=shared | place, stdin=subprocess.PIPE, stdout=output)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(0.1)
    return int(any(statuses))
