"""Implements WebShop, in which the model finds and buys a product from the original catalogue."""
