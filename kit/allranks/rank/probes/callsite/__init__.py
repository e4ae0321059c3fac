"""What the user's frames say about a call: its line, its operands' names and the variables around it."""
