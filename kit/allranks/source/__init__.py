"""What the structure of a user's code says about a line. It is read with `ast`: comments and layout never count."""
