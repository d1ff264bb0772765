"""Implements Sokoban: its rules, a room generator and a reader of level files."""
