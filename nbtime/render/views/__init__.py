"""What each kind of result says, as blocks that text, HTML and reports draw."""
