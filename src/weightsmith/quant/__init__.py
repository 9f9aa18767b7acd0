"""The quantiser: it estimates losses, allocates schemes and rounds. It knows no container or engine."""
