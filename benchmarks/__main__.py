import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Only this allocator keeps the statistics that the memory rows read. It is the default with oneDNN.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")

import tensorflow as tf
from absl import app, flags

from benchmarks import fit, head, losses, metrics, normalize, padding, report, training

SUITES = {}
for module in losses, metrics, normalize, fit, padding, training, head:
    SUITES |= module.SUITES

_SUITES = flags.DEFINE_list("suites", list(SUITES), "The suites to run.")
_SELECT = flags.DEFINE_string(
    "select", "", "Run only the losses and metrics whose names contain this."
)
_PLOT = flags.DEFINE_string("plot", None, "Where to write the plot.")
flags.register_validator("suites", set(SUITES).issuperset, f"must be among {list(SUITES)}")


def main(_):
    tf.get_logger().setLevel("ERROR")
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    rows = []
    for name in _SUITES.value:
        for row in SUITES[name](_SELECT.value):
            print(row, flush=True)
            rows.append(row)
    print(f"\nTensorFlow {tf.__version__}, {os.cpu_count()} cores\n\n{report.table(rows)}")
    if _PLOT.value:
        report.plot(rows, _PLOT.value)


if __name__ == "__main__":
    app.run(main)
