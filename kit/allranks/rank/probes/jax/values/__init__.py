"""Write digests of what a launch takes for equal on all ranks. `diagnosis/digests.py` compares them."""
