"""Task lists, stored episodes and their Great Expectations suites."""
