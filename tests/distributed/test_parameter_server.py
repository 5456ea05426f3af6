"""ParameterServerStrategy, on servers that talk over loopback."""

from tests.helpers import free_addresses
from tests.processes import python

SCRIPT = """
import os, sys
import numpy as np, pytest, tensorflow as tf
import tfweighted as tfw

cluster = tf.train.ClusterSpec({"ps": sys.argv[1:2], "worker": sys.argv[2:]})
servers = [
    tf.distribute.Server(cluster, job, i, protocol="grpc")
    for job in cluster.jobs for i in range(cluster.num_tasks(job))
]
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
strategy = tf.distribute.experimental.ParameterServerStrategy(resolver)
coordinator = tf.distribute.experimental.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    normalize = tfw.StreamingNormalize(0.0)
normalize.adapt([1.0, 3.0, 5.0], verbose=False)

def schedule(step):
    return coordinator.schedule(tf.function(lambda: strategy.run(step))).fetch()

loss = tfw.losses.MeanAbsoluteError()
print(schedule(lambda: loss([0, 0, 0], normalize.transform([7.0, 11.0, 0.0]), [1, 1, 0])))
with pytest.raises(RuntimeError, match="Call `adapt` on the coordinator"):
    schedule(lambda: normalize.update([1.0]))
print(float(normalize.count), flush=True)
os._exit(0)  # The servers cannot be stopped.
"""


def test_losses_and_transform_work_and_update_is_refused():
    assert python("-c", SCRIPT, *free_addresses(2)).split() == ["3.0", "3.0"]
