"""One page per algorithm, and the loop around them."""
