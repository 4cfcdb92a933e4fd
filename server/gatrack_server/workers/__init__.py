"""Several front ends, each in a worker process, around the one process that has the device."""
