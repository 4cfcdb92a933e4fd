"""What runs a network. A backend owns the node cache, and alone touches a device."""
