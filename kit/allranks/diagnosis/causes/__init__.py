"""One module per cause. Its finders decide from the evidence, and its `explain` functions put that into words."""
