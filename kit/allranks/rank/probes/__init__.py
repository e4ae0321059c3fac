"""What runs inside a rank and writes its trace."""
