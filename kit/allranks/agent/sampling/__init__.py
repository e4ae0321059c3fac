"""Sample from outside where a rank's main thread is, and what it is doing. The rank is never stopped or signalled.

    `samples`     is what the others get: a `Sample`, from a `SampleFeed`
    `sampler`     takes them, when `pace` says so, from these sources:
    `python`      the frames, threads and GIL of the rank's interpreter
    `kernel`      whether a thread runs or what it sleeps on; `starvation` whether it was kept from running
    `calls`       the rank's latest records
    `xla`         how busy the devices of the CPU backend are
    `awaited`     which thread the main one waits for

py-spy gives only the names of threads here. A `dump` costs 10 to 40 ms. Its `record` tells nothing until it ends, has
one fixed rate, and reads all threads for each sample, which takes 0.2 ms with one and 16 ms with 100. Reading the
frames of one thread ourselves takes microseconds, and gives its state at the same moment.
"""
