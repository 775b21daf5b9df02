"""The local Linux machine: paths, files, processes, cgroups and sockets."""
