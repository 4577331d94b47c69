Name = "node"
PartitionableSlot = true
Cpus = 2
Memory = 4096
Disk = 1048576
Requirements = TARGET.RequestCpus <= Cpus

Name = "node_1"
DynamicSlot = true
ParentSlot = "node"
Cpus = 2
Memory = 128
Disk = 1024
RemoteUser = "ben@pool"
TotalJobRunTime = 0
AllowedExecuteDuration = 6000
