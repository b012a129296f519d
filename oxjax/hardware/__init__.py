"""How a train step is laid out on the devices, and whether it fits in their memory."""
