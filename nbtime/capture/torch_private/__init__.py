"""Every private torch name that nbtime uses."""
