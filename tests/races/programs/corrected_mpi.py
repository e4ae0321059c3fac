"""The corrected twins of the races under MPI, in one script."""

import file_mpi
import wildcard

file_mpi.main(corrected=True)
wildcard.main(corrected=True)
