"""One file a command. `parse(arguments)` reads its command line and changes nothing, and `main` runs it."""
