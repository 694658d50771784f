"""Looking inside compiled code: twins of its graphs, their kernels' owners, and its breaks."""
