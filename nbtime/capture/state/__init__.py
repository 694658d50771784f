"""Finding what code can change, and putting it back."""
