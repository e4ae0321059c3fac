"""Each wrapper of the shim hands MPI the arguments that it was given. The checks are generated from `mpi.h`.

A C program calls every wrapper with a different value in each place. It stands in for MPI too, and prints what arrives.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections import defaultdict
from pathlib import Path

import pytest

MPIS = {"mpicc": f"{sys.prefix}/lib/libmpi.so.12", "mpicc.openmpi": "libmpi.so.40"}
BUILD = (
    "import pathlib, sys; from allranks.rank.probes.mpi import mpi_library, shim_build\n"
    "shim_build.compile_shim(sys.argv[1:], mpi_library.load_library(), pathlib.Path('shim.so').absolute())"
)
# The calls that the shim makes of others: for each of those, the places of the arguments that it must begin with.
MADE_OF = {
    "Send": {"Isend": range(6)},
    "Ssend": {"Issend": range(6)},
    "Bsend": {"Ibsend": range(6)},
    "Rsend": {"Irsend": range(6)},
    "Recv": {"Irecv": range(6)},
    "Sendrecv": {"Isend": [0, 1, 2, 3, 4, 10], "Irecv": range(5, 11)},
    "Sendrecv_replace": {"Pack": range(3), "Isend": [None, None, None, 3, 4, 7], "Irecv": [0, 1, 2, 5, 6, 7]},
    "Startall": {"Start": [1]},
}


def output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout


def prototypes(compiler):
    """The parameters of each function, by its name without a prefix."""
    Path("header.c").write_text("#include <mpi.h>\n")
    header = " ".join(output(compiler, "-E", "-P", "-D__attribute__(x)=", "header.c").split())
    found = re.findall(r"\bint PMPI_(\w+) ?\(([^()]*)\)", header)
    return {name: [each.strip() for each in listed.split(",") if each != "void"] for name, listed in found}


def name_of(parameter):
    return re.findall(r"\w+", parameter.partition("[")[0])[-1]


def printing(label, values):
    arguments = "".join(f", (long long)(intptr_t)({value})" for value in values)
    return f'printf("{label}{" %lld" * len(values)}\\n"{arguments});'


def stand_in(name, parameters):
    """It answers 0 wherever a number is asked for."""
    answers = [f"*{name_of(each)} = 0;" for each in parameters if re.fullmatch(r"(int|MPI_Count) ?\* ?\w+", each)]
    body = [printing(f"got {name}", [name_of(each) for each in parameters]), *answers, "return 0;"]
    return f"int PMPI_{name}({', '.join(parameters) or 'void'}) {{ {' '.join(body)} }}"


def value_of(parameter, place):
    if "*" in parameter or "[" in parameter:
        return f"(void *)memory[{place}]"
    kind = parameter.removesuffix(name_of(parameter)).strip()
    is_wide = kind in ("MPI_Count", "MPI_Aint", "MPI_Offset")
    return f"({kind})(intptr_t){place + 2 + (is_wide << 32)}"


def call(name, parameters):
    """In a process of its own, so that the shim remembers nothing of the other calls."""
    values = [value_of(parameter, place) for place, parameter in enumerate(parameters)]
    announcement = printing(f"gave {name}", values)
    return f"if (!fork()) {{ {announcement} MPI_{name}({', '.join(values)}); exit(0); }} wait(NULL);"


def expected_calls(name, given):
    plain = name.removesuffix("_c")
    if plain not in MADE_OF:
        return {name: given}
    suffix = name.removeprefix(plain)
    parts = MADE_OF[plain].items()
    return {part + suffix: [None if at is None else given[at] for at in places] for part, places in parts}


def begins_with(values, expected):
    return len(values) >= len(expected) and all(wanted in (None, value) for value, wanted in zip(values, expected))


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", MPIS)
def test_the_shim_compiles_without_a_warning_and_passes_every_argument_on(wrapper, tmp_path, monkeypatch):
    compiler = shutil.which(wrapper, path=sysconfig.get_path("scripts")) or shutil.which(wrapper)
    if not compiler:
        pytest.skip(f"{wrapper} is not installed")
    monkeypatch.chdir(tmp_path)
    strict = [compiler, "-Wall", "-Wshadow", "-Werror"]
    subprocess.run(
        [sys.executable, "-c", BUILD, *strict], env=os.environ | {"MPI4PY_LIBMPI": MPIS[wrapper]}, check=True
    )
    symbols, declared = output("nm", "-D", "shim.so"), prototypes(compiler)
    wrapped = re.findall(r" T MPI_(\w+)", symbols)
    lines = [f"#include <{name}.h>" for name in ("mpi", "stdint", "stdio", "stdlib", "sys/wait", "unistd")]
    lines += ["static long memory[16][64];"]
    lines += [stand_in(name, declared[name]) for name in re.findall(r" U PMPI_(\w+)", symbols)]
    lines += ["int main(void) {", *(call(name, declared[name]) for name in wrapped), "}"]
    Path("check.c").write_text("\n".join(lines))
    output(compiler, "check.c", "-rdynamic", "./shim.so", "-o", "check")

    given, arrived = {}, {}  # a wrapper that crashes is in neither
    for line in output("./check").splitlines():
        verb, name, *values = line.split()
        if verb == "gave":
            given[name] = values
            calls = arrived[name] = defaultdict(list)
        else:
            calls[name].append(values)
    wrong = [
        (name, part, expected, arrived[name][part])
        for name in wrapped
        for part, expected in expected_calls(name, given[name]).items()
        if not any(begins_with(values, expected) for values in arrived[name][part])
    ]
    assert wrong == []
    assert len(wrapped) > 150
