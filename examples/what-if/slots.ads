Name = "node"
PartitionableSlot = true
Cpus = 0
Memory = 4096
Rank = 0
Requirements = TARGET.RequestCpus <= Cpus

Name = "node_1"
DynamicSlot = true
ParentSlot = "node"
Cpus = 1
Memory = 1024
RemoteUser = "ana@pool"
JobId = "1.0"
TotalJobRunTime = 600

Name = "node_2"
DynamicSlot = true
ParentSlot = "node"
Cpus = 1
Memory = 1024
RemoteUser = "ana@pool"
JobId = "1.1"
TotalJobRunTime = 1200

Name = "node_3"
DynamicSlot = true
ParentSlot = "node"
Cpus = 1
Memory = 1024
RemoteUser = "ana@pool"
JobId = "1.2"
TotalJobRunTime = 1800

Name = "node_4"
DynamicSlot = true
ParentSlot = "node"
Cpus = 1
Memory = 1024
RemoteUser = "ana@pool"
JobId = "1.3"
TotalJobRunTime = 2400
