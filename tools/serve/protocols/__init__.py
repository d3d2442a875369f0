"""The protocols that the server speaks. Each translates to `request.Request`, and from the events of `events`."""
