"""Write digests of what a launch takes for equal on all ranks. `diagnosis/pairing/digests.py` compares them."""
