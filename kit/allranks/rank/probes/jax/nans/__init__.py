"""`--nans`: stop at the first launch whose results hold a new NaN or infinity, and replay it to find the operation."""
