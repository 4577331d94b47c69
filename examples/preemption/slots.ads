Name = "node"
PartitionableSlot = true
Cpus = 0
Memory = 8192
Disk = 1048576
Requirements = TARGET.RequestCpus <= Cpus

Name = "node_1"
DynamicSlot = true
ParentSlot = "node"
Cpus = 1
RemoteUser = "ana@pool"
JobStart = 90000

Name = "node_2"
DynamicSlot = true
ParentSlot = "node"
Cpus = 1
RemoteUser = "ana@pool"
JobStart = 92000

Name = "node_3"
DynamicSlot = true
ParentSlot = "node"
Cpus = 1
RemoteUser = "ana@pool"
JobStart = 94000
DisruptionBudget = "web"
DisruptionMinRunning = 1

Name = "node_4"
DynamicSlot = true
ParentSlot = "node"
Cpus = 1
RemoteUser = "ana@pool"
JobStart = 99000
