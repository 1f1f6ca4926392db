"""Reading logs. The keeper writes them."""
