"""`%clean_slate` undoes what a test has changed on a rank. The pool loads this file there, before any test."""

import gc
import os
import sys

from IPython import get_ipython

_folder = os.getcwd()
_environment = dict(os.environ)
_argv = list(sys.argv)
_path = list(sys.path)
_jax_options = {}


def clean_slate(line):
    get_ipython().run_line_magic("reset", "-f")
    _forget_the_tests_modules()
    os.chdir(_folder)
    sys.argv[:] = _argv
    sys.path[:] = _path
    for name in os.environ.keys() - _environment.keys():
        del os.environ[name]
    os.environ.update(_environment)
    if "jax" in sys.modules:
        _restore_jax(sys.modules["jax"])
    # What is left belongs to libraries, and would take each later collection a tenth of a second to search.
    gc.collect()
    gc.freeze()


def _forget_the_tests_modules():
    folders = tuple(os.path.join(folder, "") for folder in sys.path if folder not in _path)
    if not folders:
        return
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if file and file.startswith(folders):
            del sys.modules[name]


def _restore_jax(jax):
    """Reset JAX's options to those that were first seen, and drop its compiled programs."""
    for name, value in jax.config.values.items():
        first = _jax_options.setdefault(name, value)
        if value != first:
            jax.config.update(name, first)
    jax.clear_caches()


get_ipython().register_magic_function(clean_slate)
