"""One file for each subcommand. To add one, write its `Subcommand` here and list it in `main.SUBCOMMANDS`."""
