"""How users describe a job: options, job files, arrays and layouts."""
