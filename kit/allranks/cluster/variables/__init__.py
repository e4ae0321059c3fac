"""Compare the ranks' variables, and move values between the ranks and the notebook."""
