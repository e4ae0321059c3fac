"""Say which ranks held the job up, by how much, where and why. `Evidence.delays` has the result."""
