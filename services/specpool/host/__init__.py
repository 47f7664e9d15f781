"""What this machine or container offers."""
