"""Where outputs live, addressed by what made them."""
