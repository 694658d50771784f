"""The session, the devices and the objects that all measuring works with."""
