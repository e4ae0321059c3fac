"""The usual size of each workload, by runtime. Most take plain processes 5 to 25 ms."""

SIZES = {
    "jax": {
        "launches": 100,
        "launches_ahead_of_the_devices": 100,
        "launches_from_a_thread": 100,
        "launches_with_a_late_rank": 5,
        "local_launches": 2500,
        "eager_operations": 10,
        "leaves": 50,
        "sharded_batches": 1,
        "replicated_host_data": 1,
        "compilations": 1,
        "recompilations": 1,
        "local_compilations": 1,
        "collectives_in_a_program": 5,
        "gathers_to_the_host": 15,
        "barriers": 25,
        "key_waits": 25,
        "prints": 2500,
    },
    "mpi": {
        "idling": 50,  # first, since an agent is up to a second behind with its work
        "mpi_collectives": 5000,
        "mpi_messages": 5000,
        "mpi_pickled_messages": 2500,
        "mpi_requests": 2500,
        "mpi_open_requests": 500,
        "mpi_polls": 25_000,
        "mpi_large_messages": 1,
        "mpi_communicators": 250,
        "mpi4jax_loop": 5000,
        "mpi4jax_launches": 100,
        "prints_to_stderr": 2500,
        "python_calls": 100_000,
        "garbage": 50_000,
    },
}
