"""One generation of the daemon: how it is put together, serves, and stops."""
