"""Jobs: admitting them, driving them to their end, and the methods about them."""
