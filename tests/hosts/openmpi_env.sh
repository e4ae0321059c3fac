#!/bin/sh
# Usage: openmpi_env.sh FOLDER
# Builds an environment on Debian's Python and Open MPI that any user can read. It is kept until the pins change.
set -eu
umask 022
venv=$1
cd "$(dirname "$0")/../.."
mpi4jax=$(sed -n 's/^MPI4JAX := //p' Makefile)
recipe="$mpi4jax $(cat pins/dev.txt tests/hosts/openmpi_env.sh | sha256sum)"
[ "$(cat "$venv/.ready" 2>/dev/null)" = "$recipe" ] && exit

uv=${UV:-$(command -v uv || echo .tools/bin/uv)}
"$uv" venv --quiet --clear --python /usr/bin/python3 "$venv"
# Copies, since links into uv's cache would keep its permissions.
install="$uv pip install --quiet --python $venv/bin/python --link-mode copy --compile-bytecode"
$install -r pyproject.toml -c pins/dev.txt mpi4py nanobind setuptools
# CUDA_PATH names a place without headers, which skips the CUDA build.
export MPI4JAX_BUILD_MPICC=/usr/bin/mpicc.openmpi CUDA_PATH=/dev/null
$install --no-cache --no-build-isolation --no-deps "$mpi4jax"
echo "$recipe" > "$venv/.ready"
