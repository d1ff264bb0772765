"""WebShop: finding and buying a product, on the original catalogue files."""
