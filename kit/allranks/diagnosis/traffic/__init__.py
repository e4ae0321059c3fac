"""How much a cell communicated, in all and by line."""
