ClusterId = 1
ProcId = 0
RequestCpus = 1
Requirements = true
Owner = "ana"

ClusterId = 1
ProcId = 1
RequestCpus = 1
Requirements = true
Owner = "ana"

ClusterId = 1
ProcId = 2
RequestCpus = 1
Requirements = true
Owner = "ana"

ClusterId = 1
ProcId = 3
RequestCpus = 1
Requirements = true
Owner = "ana"
