"""Let plain `pytest --nbval` compare every output of the tutorials, but for what depends on versions."""

import pytest

# NetKet takes half a minute, and the faults of the other two are among the cases.
ONLY_IN_ACCURACY_RUNS = ("02_recompile_on_one_rank", "03_reordered_allreduce", "05_netket_hang")

# Patterns and their replacements, by tutorial. They apply to saved and to fresh outputs, as text and as HTML.
VARYING = {
    "01_first_hang": {
        # After a finding, the ranks must drop their compiled programs from JAX 0.12 on, and may keep them before.
        r"(?<=12 collectives, )(1 compile|2 compiles)": "FEW compiles",
    },
    "05_netket_hang": {
        r"\d\d+ compiles": "MANY compiles",  # how many small programs NetKet needs is up to JAX
    },
    "07_wrong_model": {
        r"\d+ compiles?": "SOME compiles",
        r"allranks: replaying update, at operation \d+\n": "",  # every two seconds
        r"(?<=finite value was )\[[^]]*\]|(?<=, after )\d\.\d+": "VALUE",  # their last digits depend on the CPU
    },
    "08_needless_all_gather": {
        r"\(?[\d,]+\.\d m?s\)?": "TIME",
        r"  +": "  ",  # and the column width that the times set
        r"\d+ compiles?": "SOME compiles",
    },
    "09_the_slow_rank": {
        # What a busy machine adds to the table.
        r"(?m)^(?!note).*(descheduled|in turn|ranks 0-1[ <]|not marked).*\n": "",
        r"[\d.]+ s\b|\d+%": "SO MUCH",
        r"in \d+ of 12 steps": "in SOME steps",
        r"  +": "  ",  # and the column widths that those set
    },
    "10_right_on_one_device": {
        r"\d[\d.e-]*%": "SO MUCH",  # sketches and rounding depend on JAX and on the CPU
        r"(?<=20 launches on 1 device and 2)[^<\n]*": "",  # and so does whether the runs drift at all
    },
    "06_below_jax": {
        r"\b(python|jax|jaxlib) \d+\.\d+\.\w+": r"\1 VERSION",
        # Frames inside JAX and the standard library. Those of the cell are compared.
        r"(?m)^  \w+\.py:\d+ .*\n": "",
        r"<tr [^>]*><td [^>]*>\w+\.py:\d+</td>.*</tr>\n": "",
        r"(?m)^(  In\[\d+\]:\d+) +(\S+) +": r"\1  \2  ",  # and the column widths that those frames set
        # XLA's own frames, which are missing where py-spy may not attach.
        r"\n\nNative stack of .*(?=\n\n)|\nNative stack of (?:(?!</div>).)*": "",
        r"<div [^>]*>Native stack of [^<]*</div>\n": "",
    },
}


def pytest_configure(config):
    config.pluginmanager.import_plugin("tests.tolerated")


def pytest_itemcollected(item):
    if item.path.stem in ONLY_IN_ACCURACY_RUNS:
        item.add_marker(pytest.mark.exhaustive)
    elif item.path.stem != "01_first_hang":
        item.add_marker(pytest.mark.slow)


def pytest_collectstart(collector):
    if hasattr(collector, "sanitize_patterns"):
        collector.sanitize_patterns.update(VARYING.get(collector.path.stem, {}))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    """Verdicts name cells as `In[4]`. Unlike Jupyter, nbval keeps no history, and so would not number them."""
    if kernel := getattr(item.parent, "kernel", None):
        client = kernel.kc
        client.execute = lambda code, **options: type(client).execute(client, code, **options | {"store_history": True})
