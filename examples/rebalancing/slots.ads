Name = "new"
PartitionableSlot = true
HasSsd = true
Cpus = 4
Requirements = TARGET.RequestCpus <= Cpus

Name = "old"
PartitionableSlot = true
HasSsd = false
Cpus = 1
Requirements = TARGET.RequestCpus <= Cpus

Name = "old_1"
DynamicSlot = true
ParentSlot = "old"
Cpus = 1
RemoteUser = "ana@pool"
DisruptionBudget = "web"
DisruptionMinRunning = 2

Name = "old_2"
DynamicSlot = true
ParentSlot = "old"
Cpus = 1
RemoteUser = "ana@pool"
DisruptionBudget = "web"
DisruptionMinRunning = 2

Name = "old_3"
DynamicSlot = true
ParentSlot = "old"
Cpus = 1
RemoteUser = "ana@pool"
DisruptionBudget = "web"
DisruptionMinRunning = 2
