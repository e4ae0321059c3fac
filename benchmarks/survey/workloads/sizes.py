"""The usual size of each workload, by runtime. Most take plain processes 10 to 50 ms."""

SIZES = {
    "jax": {
        "launches": 200,
        "launches_ahead_of_the_devices": 200,
        "launches_from_a_thread": 200,
        "launches_with_a_late_rank": 10,
        "local_launches": 5000,
        "eager_operations": 20,
        "leaves": 100,
        "sharded_batches": 1,
        "replicated_host_data": 1,
        "compilations": 1,
        "recompilations": 1,
        "local_compilations": 1,
        "collectives_in_a_program": 10,
        "gathers_to_the_host": 30,
        "barriers": 50,
        "key_waits": 50,
        "prints": 5000,
    },
    "mpi": {
        "idling": 100,  # first, since an agent is up to a second behind with its work
        "mpi_collectives": 10_000,
        "mpi_messages": 10_000,
        "mpi_pickled_messages": 5000,
        "mpi_requests": 5000,
        "mpi_open_requests": 1000,
        "mpi_polls": 50_000,
        "mpi_large_messages": 1,
        "mpi_communicators": 500,
        "mpi4jax_loop": 10_000,
        "mpi4jax_launches": 200,
        "prints_to_stderr": 5000,
        "python_calls": 200_000,
        "garbage": 100_000,
    },
}
