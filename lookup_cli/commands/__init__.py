"""One file for each subcommand: parse, call the library, print."""
