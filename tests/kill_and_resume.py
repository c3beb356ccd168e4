"""Kills training at random times, half of them during a save, and compares the result with an uninterrupted run's.

    python kill_and_resume.py CASES_JSON OUTPUT_DIRECTORY KILL_COUNT

Each case is a list of recipe, data, world size and overrides. Ranks are forked from this process, so that the slow
imports happen once.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import accelerate  # noqa: F401
import matplotlib.figure  # noqa: F401
import torch
import torch._dynamo
import torch.distributed.fsdp
import transformers
from distributed_jobs import find_free_port
from safetensors.torch import load_file

import deixis
import deixis.pipeline
import deixis_grounding.training.builder  # noqa: F401
from deixis_core.training import run_report


def start_ranks(recipe, data, world_size, overrides, directory):
    port, pids = find_free_port(), []
    for rank in range(world_size):
        if pid := os.fork():
            pids.append(pid)
            continue
        if world_size > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
        status = 1
        try:
            deixis.train(recipe, data, out=directory, overrides=overrides, resume=True)
            status = 0
        except SystemExit as error:
            status = error.code
        except KeyboardInterrupt:
            status = 128 + signal.SIGINT
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(status)
    return pids


def wait_for_exit(pids):
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the run made no progress"
        time.sleep(0.001)


def get_last_step(directory):
    return max((int(path.name.removeprefix("step-")) for path in directory.glob("checkpoints/step-*")), default=0)


def run_case(recipe, data, world_size, overrides, directory, kill_count, stop_signal):
    case = recipe, data, world_size, overrides | {"train.steps": 10 * kill_count + 10, "train.save_every": 2}
    rng, reference, killed = random.Random(0), directory / "reference", directory / "killed"
    assert wait_for_exit(start_ranks(*case, reference)) == [0] * world_size
    for kill in range(kill_count + 1):
        previous_step, pids = get_last_step(killed), start_ranks(*case, killed)
        wait_until(lambda: get_last_step(killed) > previous_step)  # noqa: B023
        if kill == kill_count:
            os.kill(pids[-1], stop_signal)
            assert wait_for_exit(pids) == [128 + stop_signal] * world_size
            break
        if kill % 2:
            wait_until(lambda: any(killed.glob("checkpoints/.step-*/*")))
        else:
            time.sleep(rng.uniform(0, 0.08))
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        assert wait_for_exit(pids)[0] == -signal.SIGKILL
    assert wait_for_exit(start_ranks(*case, killed)) == [0] * world_size
    weights = (load_file(run / "model/model.safetensors") for run in (reference, killed))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def main(cases, directory, kill_count):
    for name in ("SiglipVisionModel", "Dinov2WithRegistersModel"):
        getattr(transformers, name)
    run_report.render_line_chart = lambda *_: ""
    for index, case in enumerate(json.loads(cases)):
        run_case(*case, Path(directory, str(index)), int(kill_count), (signal.SIGTERM, signal.SIGINT)[index % 2])
        print(f"Case {index} resumed to identical weights.", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
