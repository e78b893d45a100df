"""What a worker can be asked to do. Each module defines `run(channel, **arguments)`."""
