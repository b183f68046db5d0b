"""The `distnn` command and process supervision."""
