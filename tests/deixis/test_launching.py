"""Joining a process group, and the Slurm script."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import torch

from deixis_core.device import use_device
from deixis_core.errors import UserError
from deixis_core.training import distributed

SLURM_SCRIPT = Path(__file__).parents[2] / "configs/launch/slurm.sh"


@pytest.fixture
def cpu_flags(monkeypatch):
    """Two nodes of 8 ranks, with no real process group. Collects the `cpu` argument of each attempt to join one."""
    flags = []
    monkeypatch.setattr("accelerate.PartialState", lambda cpu: flags.append(cpu))
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"})
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "192.0.2.7")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    return flags


def test_unusable_gpus_are_an_error_unless_cpu_is_selected(cpu_flags, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    with pytest.raises(UserError, match="driver may be too old"):
        distributed.init_distributed()
    with use_device("cpu"):
        distributed.init_distributed()
    assert cpu_flags == [True]


@pytest.mark.parametrize(("address", "is_warned"), [("127.0.1.1", True), ("192.0.2.7", False)])
def test_loopback_hostname_logs_interface_hint(cpu_flags, address, is_warned, monkeypatch, capsys):
    monkeypatch.setattr(socket, "gethostbyname", lambda _: address)
    distributed.init_distributed()
    assert ("GLOO_SOCKET_IFNAME" in capsys.readouterr().err) == is_warned


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_slurm_script_forwards_core_count_and_shutdown_timeout(tmp_path):
    stubs = {
        "scontrol": "echo first; echo second",
        "srun": 'echo "$1"; shift; SLURM_NODEID=1 exec "$@"',
        "accelerate": 'echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT"; printf "%s|" "$@"',
    }
    for name, body in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_NODELIST": "all", "SLURM_CPUS_PER_TASK": "64"}
    command = ["bash", SLURM_SCRIPT, "nodes.yaml", "pipeline/paper", "--out", "my run"]
    cores, seconds, launch = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert cores == "--cpus-per-task=64"
    assert 240 <= int(seconds) < 300
    assert launch.endswith("rank|1|--main_process_ip|first|-m|deixis|train|pipeline/paper|--out|my run|--resume|")
