"""`--compiled`: module times inside `torch.compile`d code, and its graph breaks."""
