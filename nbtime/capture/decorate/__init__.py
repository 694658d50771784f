"""`nbtime.decorate`: a model that times itself in the user's own loop."""
