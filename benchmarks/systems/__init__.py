"""One module for each system under test, which starts the system and adds and removes its nodes."""
