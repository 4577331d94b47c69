ClusterId = 1
ProcId = 0
Owner = "ana"
JobStatus = 2
RemoteHost = "old_1"
RequestCpus = 1
Requirements = TARGET.HasSsd

ClusterId = 1
ProcId = 1
Owner = "ana"
JobStatus = 2
RemoteHost = "old_2"
RequestCpus = 1
Requirements = TARGET.HasSsd

ClusterId = 1
ProcId = 2
Owner = "ana"
JobStatus = 2
RemoteHost = "old_3"
RequestCpus = 1
Requirements = TARGET.HasSsd
