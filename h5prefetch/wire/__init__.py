"""Messages, addresses and framing. Nothing else knows ZeroMQ's habits."""
