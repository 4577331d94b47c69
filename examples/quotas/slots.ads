Name = "node"
PartitionableSlot = true
Cpus = 6
Memory = 8192
Disk = 1048576
Requirements = TARGET.RequestCpus <= Cpus
