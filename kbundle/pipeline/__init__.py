"""The stages and questions behind the commands: options in, a report out, and no printing."""
