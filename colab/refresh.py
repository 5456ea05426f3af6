"""Runs the notebooks, and stores their results and plots in them. Run by `make notebooks`."""

import pathlib
import tempfile

import nbclient
import nbformat


def is_log(output):
    """The frameworks' logs say nothing to a reader, and name this machine's paths."""
    return output.get("name") == "stderr" or output.get("text", "").startswith("INFO:")


for path in sorted(pathlib.Path(__file__).parent.glob("*.ipynb")):
    notebook = nbformat.read(path, as_version=4)
    metadata = dict(notebook.metadata)
    with tempfile.TemporaryDirectory() as folder:
        resources = {"metadata": {"path": folder}}
        nbclient.NotebookClient(notebook, record_timing=False, resources=resources).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [x for x in cell.outputs if not is_log(x)]
    notebook.metadata = metadata
    nbformat.write(notebook, path)
