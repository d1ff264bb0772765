"""Success on fixed tasks, its interval, and paired comparisons."""
