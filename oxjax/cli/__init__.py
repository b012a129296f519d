"""The command line. A command imports JAX only once its arguments and config have been checked."""
