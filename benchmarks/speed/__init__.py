"""The parts of `make bench`. Each measurement is a process of its own."""
