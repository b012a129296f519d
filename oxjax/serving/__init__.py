"""An HTTP server with OpenAI's interface, on the engine of `generation`."""
