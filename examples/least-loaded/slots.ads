Name = "quiet"
PartitionableSlot = true
TotalLoadAvg = 0.0
Cpus = 4
TotalCpus = 4
TotalSlotCpus = 4
Memory = 8192
TotalSlotMemory = 8192
Requirements = TARGET.RequestCpus <= Cpus

Name = "busy"
PartitionableSlot = true
TotalLoadAvg = 0.8
Cpus = 4
TotalCpus = 4
TotalSlotCpus = 4
Memory = 8192
TotalSlotMemory = 8192
Requirements = TARGET.RequestCpus <= Cpus
