"""Implements maths problems that the model solves with the help of Python."""
