"""A pytest plugin that runs each test file in a new process, two at a time.

A process keeps about 4 MB for each test that compiles, and only its end frees that. The processes
are forked from one that has imported the frameworks, so they start at once.
"""

import collections
import contextlib
import io
import multiprocessing
import os
from concurrent import futures

import pytest

PROCESS_COUNT = 2
PRELOADED_MODULES = ["tfweighted", "pytest", "scipy.stats", "sklearn.metrics"]
# These have the longest files. Starting with them keeps all processes busy to the end.
FIRST_DIRECTORIES = ["manual", "distributed", "training", "conformance", "metrics"]


class FileRunner:
    """Runs the selected tests of one file, and collects their reports."""

    def __init__(self, node_ids):
        self.node_ids, self.reports = set(node_ids), []

    def pytest_configure(self, config):
        self.config = config

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.nodeid in self.node_ids]
        if any(item.get_closest_marker("optimized_xla") for item in items):
            os.environ.pop("XLA_FLAGS", None)

    def pytest_runtest_logreport(self, report):
        hook = self.config.hook
        self.reports.append(hook.pytest_report_to_serializable(config=self.config, report=report))


def run_file(path, node_ids, options):
    runner = FileRunner(node_ids)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        pytest.main(["-p", "no:cacheprovider", *options, path], [runner])
    if {report["nodeid"] for report in runner.reports} != runner.node_ids:
        raise RuntimeError(f"Not all selected tests of {path} have run:\n{output.getvalue()}")
    return runner.reports


def get_priority(path):
    name = path.parent.name
    return FIRST_DIRECTORIES.index(name) if name in FIRST_DIRECTORIES else len(FIRST_DIRECTORIES)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    config, node_ids = session.config, collections.defaultdict(list)
    for item in session.items:
        node_ids[item.path].append(item.nodeid)
    is_interactive = config.option.usepdb or config.option.capture == "no"
    if len(node_ids) < 2 or config.option.collectonly or is_interactive or session.testsfailed:
        return None
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    options = [f"--tb={config.option.tbstyle}"]
    with futures.ProcessPoolExecutor(PROCESS_COUNT, context, max_tasks_per_child=1) as pool:
        paths = sorted(node_ids, key=get_priority)
        jobs = [pool.submit(run_file, str(path), node_ids[path], options) for path in paths]
        for job in futures.as_completed(jobs):
            for data in job.result():
                report = config.hook.pytest_report_from_serializable(config=config, data=data)
                if report.when == "setup":
                    config.hook.pytest_runtest_logstart(
                        nodeid=report.nodeid, location=report.location
                    )
                config.hook.pytest_runtest_logreport(report=report)
            if session.shouldfail:
                pool.shutdown(cancel_futures=True)
                raise session.Failed(session.shouldfail)
    return True
