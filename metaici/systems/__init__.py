"""Running, filtering and analysing any `System`, alone or under a controller."""
