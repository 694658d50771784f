"""The process, the devices and torch's private names: what all measuring stands on."""
