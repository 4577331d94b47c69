Name = "big"
Cpus = 1
Memory = 8192
Rank = 0
Requirements = true

Name = "lab"
Cpus = 1
Memory = 2048
Rank = TARGET.Owner == "ben"
Requirements = true

Name = "small"
Cpus = 1
Memory = 1024
Rank = 0
Requirements = true
