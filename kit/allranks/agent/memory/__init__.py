"""Follow a rank's memory on its host, from outside. `diagnosis.memory` judges what this writes.

`watch`    takes the samples, in a thread of its own, from these sources:
`process`  what the rank and its child processes use
`limits`   what its control groups, its job and its machine allow
`lines`    at which lines it takes the memory that it keeps, with the help of a `ledger`
`kills`    whether the kernel has killed a process for lack of memory
"""
