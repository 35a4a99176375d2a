"""The tests. As a package, this comes before any other that is named `tests`."""
