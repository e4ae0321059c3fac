"""`python -m allranks.engine`: start an ipyparallel engine that a notebook can attach to as a rank."""

from allranks.rank.notebook.main import main

if __name__ == "__main__":
    main()
