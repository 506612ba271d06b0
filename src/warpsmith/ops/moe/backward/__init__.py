"""The layer's backward pass, and its custom ops."""
