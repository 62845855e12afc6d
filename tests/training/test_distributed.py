import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from tests.helpers import ROOT, run_python, save_backbone
from tests.training.two_processes import CASES, SHARDED, VOCABULARIES

ONE_THREAD = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*args):
    options = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    return run_python("-m", "torch.distributed.run", *options, *args, env=ONE_THREAD, timeout=300)


def on_two_machines(*args):
    """Start a launcher for each machine of the example's config, both on this one."""
    launch = ["-m", "accelerate.commands.launch", "--config_file", ROOT / "examples/accelerate/machines.yaml"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]

    def run_machine(rank):
        run_python(*launch, "--machine_rank", rank, *args, env=ONE_THREAD, timeout=500)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_machine, range(2)))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Those of one process alone, and of the first and the second of two."""
    folder = tmp_path_factory.mktemp("distributed")
    script = ROOT / "tests/training/two_processes.py"
    save_backbone(folder / "backbone")
    run_python(script, folder, env=ONE_THREAD)
    on_two_machines(script, folder)
    return [torch.load(folder / f"{name}.pt") for name in ("1-0", "2-0", "2-1")]


@pytest.mark.parametrize("case", [*CASES, *VOCABULARIES, *(f"{name} with FSDP2" for name in SHARDED), "FSDP2, resumed"])
def test_two_processes_give_the_result_of_one(results, case):
    alone, first, second = (result[case] for result in results)
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, alone, atol=2e-4, rtol=1e-3)


def test_the_accelerate_example_learns_on_two_processes():
    output = torchrun(ROOT / "examples/accelerate_loop.py", "--cpu", "--steps", 20).stdout
    result = json.loads(re.search(r"\{.*\}", output)[0])
    assert result["processes"] == 2
    assert result["accuracy"] > 0.8


KILLED_DURING_A_SAVE = """
import os, signal, sys, torch
from tests.helpers import rows, tiny_model, trainer

folder, mode = sys.argv[1:]
stock_save = torch.save

def save_or_die(data, path):
    if "checkpoint-4/optimizer" in path:
        os.kill(os.getpid(), signal.SIGKILL)
    stock_save(data, path)

if mode == "kill":
    torch.save = save_or_die
options = dict(max_steps=6, save_strategy="steps", save_steps=2)
training = trainer(tiny_model(num_labels=4000), folder, rows(4000, 40), **options)
training.train(resume_from_checkpoint=mode == "resume")
"""


def test_a_run_killed_during_a_save_resumes_to_the_same_weights(tmp_path):
    whole = tmp_path / "whole"
    broken = tmp_path / "broken"
    run_python("-c", KILLED_DURING_A_SAVE, whole, "run")
    killed = run_python("-c", KILLED_DURING_A_SAVE, broken, "kill", check=False)
    assert killed.returncode == -signal.SIGKILL
    assert (broken / "checkpoint-4/model.safetensors").exists()
    run_python("-c", KILLED_DURING_A_SAVE, broken, "resume")
    weights = "checkpoint-6/model.safetensors"
    assert (whole / weights).read_bytes() == (broken / weights).read_bytes()
