"""Methods or settings, over seeds, from one warm start and at one budget."""
