"""Several real processes, with gloo on the loopback interface."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import distributed_jobs
import pytest
import tiny
import torch

import deixis
from deixis.recipes import RECIPE_DIRECTORY
from deixis_core.device import use_device

TESTS = Path(__file__).parents[1]
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
# A saved Accelerate config must not override the recipes' float32.
LAUNCH_OPTIONS = ["--mixed_precision", "bf16", "--main_process_ip", "127.0.0.1"]
KILL_COUNT = int(os.environ.get("DEIXIS_TEST_KILLS", "2"))


def run_concurrently(*commands):
    options = {"env": os.environ | ENVIRONMENT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([sys.executable, *map(str, command)], **options) for command in commands]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert [process.returncode for process in processes] == [0] * len(processes), "\n".join(outputs)[-30_000:]
    return outputs


def launch_jobs(launch_file, node_count, world_size, recipes, run, directory):
    port = distributed_jobs.find_free_port()
    launch = ["-m", "accelerate.commands.launch", "--config_file", RECIPE_DIRECTORY / "launch" / launch_file]
    launch += ["--num_machines", node_count, "--num_processes", world_size, "--main_process_port", port]
    script = [TESTS / "distributed_jobs.py", recipes["student"].parent, run, directory]
    run_concurrently(*([*launch, *LAUNCH_OPTIONS, "--machine_rank", node, *script] for node in range(node_count)))
    return torch.load(directory / "results.pt") | {"directory": directory}


@pytest.fixture(scope="module", autouse=True)
def _use_cpu():
    with use_device("cpu"):
        yield


@pytest.fixture(scope="module")
def two_nodes(recipes, run, tmp_path_factory):
    return launch_jobs("four-nodes.yaml", 2, 2, recipes, run, tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def three_ranks(recipes, run, tmp_path_factory):
    return launch_jobs("one-node.yaml", 1, 3, recipes, run, tmp_path_factory.mktemp("three"))


@pytest.mark.parametrize("launch", ["two_nodes", "three_ranks"])
def test_gradients_steps_and_scores_match_one_rank(launch, request, recipes, run, tmp_path):
    results, expected = (
        request.getfixturevalue(launch),
        distributed_jobs.run_step_jobs(recipes["student"].parent, run, False),
    )
    for shard in (False, True):
        torch.testing.assert_close(results[shard], expected, atol=2e-5, rtol=1e-3)
    assert results["eval"] == deixis.evaluate(run, run / "scenes/test.jsonl", out=tmp_path)


def test_two_ranks_curate_same_selection_as_one(two_nodes, run, tmp_path):
    assert two_nodes["curation"] == distributed_jobs.run_curation(run, tmp_path)


@pytest.mark.parametrize("head", ["voting", "regions"])
def test_grounder_on_two_ranks_matches_accumulation_on_one(head, two_nodes, recipes, run, tmp_path):
    expected = distributed_jobs.train_grounder(recipes["student"].parent, run, tmp_path, head)
    for shard in (False, True):
        torch.testing.assert_close(two_nodes[head, shard], expected, atol=5e-4, rtol=0)
        lines = (two_nodes["directory"] / f"{head}-{shard}/metrics.jsonl").read_text().splitlines()
        assert json.loads(lines[-1])["unreadable_images"] > 0


def test_one_rank_resumes_sharded_checkpoint_of_two(two_nodes, recipes, run, tmp_path):
    directory = shutil.copytree(two_nodes["directory"] / "voting-True", tmp_path / "run")
    shutil.rmtree(directory / "model")
    (progress,) = directory.glob("checkpoints/*/progress.json")
    progress.write_text(progress.read_text().replace('"steps": 8', '"steps": 10'))
    deixis.train(directory / "recipe.yaml", run / "scenes/train.json", out=directory, resume=True)
    assert [path.name for path in (directory / "checkpoints").iterdir()] == ["step-000000010"]


def test_killed_runs_resume_to_identical_weights(recipes, run, captions, tmp_path):
    data, ema = run / "scenes/train.json", {"train.average": 0.9}
    thawing = {"freeze": {"image": 2, "text": 2, "thaw_by": 0.7}, "train.validate_every": 4, "patience": 9}
    cases = [
        (recipes["student"], data, 2, ema | {"train.shard": True}),
        (recipes["grounder"], data, 1, ema | {"student": run, "vlm.frozen_layers": 1}),
        (recipes["grounder"], data, 2, tiny.REGIONS | ema | {"student": run}),
        (recipes["clip"], captions, 2, ema | thawing),
    ]
    (output,) = run_concurrently([TESTS / "kill_and_resume.py", json.dumps(cases, default=str), tmp_path, KILL_COUNT])
    assert output.count("resumed to identical weights") == len(cases)
