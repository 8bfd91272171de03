import pytest

from pnps.benchmark import BaselineSettings, Method, Options
from pnps.benchmark.runs import Entry, plan_runs
from pnps.benchmark.task import read_task
from pnps.detector import Settings
from tests.cli.running import pnps

WORDS = ("cat", "dog", "tree", "car", "cup", "sky", "road", "fish", "lamp", "shoe")


@pytest.fixture(scope="session")
def create_trial(task):
    def create_trial(backbone, **baselines):
        options = Options(
            fit=Settings(backbone=backbone, precision="float32", device="cpu"),
            baselines=BaselineSettings(**{"scale": 100} | baselines),
            words=WORDS,
        )
        [run] = plan_runs(read_task(task), [Entry(Method("unused", print), options)])
        return run.create_trial()

    return create_trial


@pytest.fixture(scope="session")
def trial(create_trial, tiny_siglip):
    return create_trial(tiny_siglip, steps=15, negative_steps=5, cocoop_steps=5)


@pytest.fixture
def run_benchmark(task, tiny_siglip):
    return lambda *options, task=task: pnps("benchmark", task, "--backbone", tiny_siglip, *options)
