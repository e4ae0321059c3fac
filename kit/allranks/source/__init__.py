"""What the structure of a user's code says about a line. It is read with `ast`: comments and layout never count.

`structure` finds the statement at a line, and most other modules each answer one question about it.
Three make source fit to leave its host, and keep the number of each line:

    `outline`    a library's function, without its names and strings
    `redaction`  a user's file, without its comments and private strings
    `skeleton`   a user's file, without the definitions that no call was made from
"""
