"""MultiWorkerMirroredStrategy, on two processes that talk over loopback."""

import json
import signal

import numpy as np
import pytest

from tests import two_heads
from tests.heads import test_in_batch
from tests.helpers import close, events, free_addresses
from tests.metrics import registry
from tests.processes import Python


def start(folder, *args):
    cluster = {"worker": free_addresses(2)}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    module = "tests.distributed.worker"
    return [Python("-m", module, folder, *args, TF_CONFIG=json.dumps(c)) for c in configs]


def run(folder, *args):
    """Returns what the workers found, once they have agreed to the last bit."""
    workers = start(folder, *args)
    try:
        for worker in workers:
            worker.finish()
    finally:
        workers[1].kill()
    first, second = (json.loads((folder / f"{i}.json").read_text()) for i in range(2))
    assert first == second
    return first


def check_state(found):
    readings = np.tile(two_heads.SENSORS.reshape(-1, 2).astype(float), (2, 1))
    close(found["parameters"], two_heads.reference(epochs=2)[0])
    close(tuple(found["normalizer"]), ([88, 88], readings.mean(0), readings.var(0, ddof=1)))


def test_fit_evaluate_and_a_custom_loop(tmp_path):
    found = run(tmp_path, "unbroken")
    _, training, validation = two_heads.reference(epochs=2)
    for line in "keras", "tf_keras":
        check_state(found[line])
        close((found[line]["training"], found[line]["validation"]), (training, validation))
        assert len(events(tmp_path / "logs" / line)["normalize/count"]) == 2

    expected = [entry.expected(*entry.data()) for entry in registry.STATES for _ in range(2)]
    close(tuple(found["metrics"]), tuple(expected))

    value, _, for_keys, for_temperature = test_in_batch.expected(*test_in_batch.OPTIONS, True)
    close(found["in batch"], [[value, np.sum(for_keys**2), for_temperature]] * 2)

    loop = found["loop"]
    close((loop["sums"], loop["updated"], loop["adapted"]), ([4] * 4, [3, 4, 28], [3, 4, 28]))
    assert "inside `strategy.run`" in loop["update outside run"]
    assert "distributed dataset" in loop["adapt outside run"]


@pytest.mark.slow
def test_a_killed_worker_resumes_to_the_same_state(line, tmp_path):
    survivor, victim = start(tmp_path, "dies", line.__name__)
    try:
        assert victim.wait() == -signal.SIGKILL, victim.read("stderr")[-4000:]
    finally:
        # A cluster manager would do the same, before it restarts the job.
        survivor.kill()

    found = run(tmp_path, "resumes", line.__name__)
    assert found["epochs"] == [1]
    check_state(found)
