"""Execute the tutorials in place: all of them, or those named (`python notebooks/refresh.py 01 04_silent`)."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent
LARGEST = 100_000  # bytes
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, record_timing=False, store_widget_state=False).execute(cwd=FOLDER)
    notebook.metadata = nbformat.from_dict(METADATA)
    for cell in notebook.cells:
        tags = cell.metadata.get("tags")  # "raises-exception" lets Run All and nbval go on after a finding
        cell.metadata = {"tags": tags} if tags else {}
    text = nbformat.writes(notebook) + "\n"
    for place in (FOLDER.parent, sys.prefix, sys.base_prefix, tempfile.gettempdir(), Path.home()):
        if f"{place}{os.sep}" in text:
            sys.exit(f"{path.name} was not saved: an output holds a path in {place}.")
    if (size := len(text.encode())) >= LARGEST:
        sys.exit(f"{path.name} was not saved: it has {size:,} bytes, and the limit is {LARGEST:,}.")
    path.write_text(text, encoding="utf-8")
    print(f"{path.name}: {size:,} bytes", flush=True)


def tutorials(name: str) -> list[Path]:
    found = [path for path in sorted(FOLDER.glob("*.ipynb")) if path.name.startswith(Path(name).name)]
    return found or sys.exit(f"No tutorial's name starts with {name!r}.")


if __name__ == "__main__":
    # The kernel is whichever `python` comes first, and it should be this one.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    for path in [path for name in sys.argv[1:] or [""] for path in tutorials(name)]:
        refresh(path)
