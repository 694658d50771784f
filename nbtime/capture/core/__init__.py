"""Basics that all measuring uses: the session, devices, and inspection of objects and tensors."""
