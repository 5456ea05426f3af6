"""New Python processes, for programs that must not share the tests' state."""

import multiprocessing
import os
import pathlib
import runpy
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).parent.parent

# Importing the frameworks takes longer than most of the programs, so one server does it for all.
# It never imports tfweighted, and never starts TensorFlow's runtime.
_context = multiprocessing.get_context("forkserver")


class Python:
    """Starts `python -c CODE ...`, `python -m MODULE ...` or `python FILE ...`."""

    def __init__(self, *args, **environment):
        self._folder = tempfile.TemporaryDirectory()
        _context.set_forkserver_preload(["tensorflow", "keras", "tf_keras"])
        arguments = self._folder.name, list(map(str, args)), environment
        self._process = _context.Process(target=_main, args=arguments)
        self._process.start()

    def wait(self):
        """Returns the exit code, and stops the process if it takes too long."""
        self._process.join(timeout=400)
        self.kill()
        return self._process.exitcode

    def kill(self):
        self._process.kill()
        self._process.join()

    def read(self, stream):
        return pathlib.Path(self._folder.name, stream).read_text()

    def finish(self):
        """Waits for the process to succeed, and returns what it printed."""
        assert self.wait() == 0, self.read("stderr")[-4000:]
        return self.read("stdout")


def python(*args):
    return Python(*args).finish()


def python_from_scratch(code, **environment):
    """Like `python("-c", code)`, for a program that depends on how the frameworks are imported."""
    options = {"cwd": ROOT, "env": os.environ | environment, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "-c", code], timeout=400, **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def python_without_package(code):
    """Runs code in a new process in which importing tfweighted raises."""
    return python("-c", f"import sys; sys.modules['tfweighted'] = None\n{code}")


def _main(folder, args, environment):
    assert "tfweighted" not in sys.modules
    for descriptor, stream in enumerate(["stdout", "stderr"], 1):
        os.dup2(os.open(f"{folder}/{stream}", os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.update(environment)
    os.chdir(ROOT)
    runpy.run_path("tests/speed.py")["switch_off_autotuning"]()
    sys.argv = args[1:] if args[0] in ("-c", "-m") else args
    if args[0] == "-c":
        exec(args[1], {"__name__": "__main__"})
    elif args[0] == "-m":
        runpy.run_module(args[1], run_name="__main__")
    else:
        runpy.run_path(args[0], run_name="__main__")
