"""Bootstrap draws and the intervals made from them."""
