"""What a loop that watches running ranks does next, as pure functions of their verdict and a clock."""
