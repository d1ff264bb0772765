"""Signals that tell a healthy run from a failing one."""
