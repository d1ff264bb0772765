"""Evaluation on fixed tasks, with confidence intervals and the promotion gate."""
