"""What passes, what fails, and where the fault lies."""
