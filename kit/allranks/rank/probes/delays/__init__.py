"""Make one rank late, for `allranks run --repeat` and `--seed`. No other run installs any of this."""
