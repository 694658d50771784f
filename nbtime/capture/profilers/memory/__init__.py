"""`--memory`: allocations, peaks and what holds them."""
