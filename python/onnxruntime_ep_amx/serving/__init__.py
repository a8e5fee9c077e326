"""The HTTP server. A request passes `endpoint`, one of the `routes`, and a lane of `scheduler`."""
