"""Starts, watches and stops the services: on this machine, or on Ray."""
